"""Flags, with mistakes that read like any other."""

import argparse
import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from meshmoe.trainer.errors import UserError, require_local


def at_least(least: float, most: float = math.inf) -> Callable[[str], float]:
    """A flag's type: an integer if `least` is one."""

    def number(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= (value := type(least)(text)) <= most and value < math.inf:
                return value
        kind = "an integer" if isinstance(least, int) else "a number"
        limit = f" and ≤ {most:g}" if most < math.inf else ""
        raise argparse.ArgumentTypeError(f"takes {kind} ≥ {least:g}{limit}, not '{text}'")

    return number


def local(text: str) -> str:
    """A flag's type: a path, and no URL."""
    try:
        return require_local("", text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error).strip(": .")) from None


def local_path(text: str) -> Path:
    return Path(local(text))


def size(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*(?:E\d)?) ?([KMG]?)B?", text.upper())
    if not (found and (value := round(float(found[1]) * 1000 ** " KMG".index(found[2] or " ")))):
        raise argparse.ArgumentTypeError(f"takes a size such as 500M or 2G, not '{text}'")
    return value


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. `{self.prog} --help` lists the flags.")
