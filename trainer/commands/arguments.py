"""Flags, with mistakes that read like any other."""

import argparse
import contextlib
import math
import re
from collections.abc import Callable
from typing import NoReturn

from trainer.errors import UserError


def at_least(least: float) -> Callable[[str], float]:
    """A flag's type: an integer if `least` is one."""

    def number(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= (value := type(least)(text)) < math.inf:
                return value
        kind = "an integer" if isinstance(least, int) else "a number"
        raise argparse.ArgumentTypeError(f"takes {kind} ≥ {least:g}, not '{text}'")

    return number


def size(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*(?:E\d)?) ?([KMG]?)B?", text.upper())
    if not (found and (value := round(float(found[1]) * 1000 ** " KMG".index(found[2] or " ")))):
        raise argparse.ArgumentTypeError(f"takes a size such as 500M or 2G, not '{text}'")
    return value


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. `{self.prog} --help` lists the flags.")
