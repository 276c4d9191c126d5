"""An argparse parser that raises `UserError`, and the argument types that the commands share."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import require_local, require_no_credentials

_SIZE_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9}


class Parser(argparse.ArgumentParser):
    """Reports a bad flag like any other mistake, where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. `{self.prog} --help` lists the flags.")


def at_least(least: float, most: float = math.inf) -> Callable[[str], float]:
    """Return an argument type for finite numbers in a range, or integers if `least` is one."""

    def number(text: str) -> float:
        try:
            value = type(least)(text)
        except ValueError:
            value = math.nan
        if least <= value <= most and value < math.inf:
            return value
        kind = "an integer" if isinstance(least, int) else "a number"
        limit = f" and ≤ {most:g}" if most < math.inf else ""
        raise argparse.ArgumentTypeError(f"takes {kind} ≥ {least:g}{limit}, not '{text}'")

    return number


def path_string(text: str) -> str:
    """Accept a path as it was typed, and refuse a URL."""
    return _checked(require_local, text)


def path_or_url(text: str) -> str:
    """Accept a path or a URL as it was typed, and refuse a URL with credentials."""
    return _checked(require_no_credentials, text)


def _checked(check: Callable[[str, str], str], text: str) -> str:
    try:
        return check("", text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error).strip(": .")) from None


def local_path(text: str) -> Path:
    """Parse a path, and refuse a URL."""
    return Path(path_string(text))


def size(text: str) -> int:
    """Parse a positive size with an optional decimal unit, such as 500M, 2GB or 1e6."""
    match = re.fullmatch(r"(\d+\.?\d*(?:E\d)?) ?([KMG]?)B?", text.upper())
    value = round(float(match[1]) * _SIZE_UNITS[match[2]]) if match else 0
    if value == 0:
        raise argparse.ArgumentTypeError(f"takes a size such as 500M or 2G, not '{text}'")
    return value
