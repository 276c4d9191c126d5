"""Formats numbers, text and tables for the console."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate


def table(rows: Iterable[Sequence[str]], align: str) -> list[str]:
    """Lay out rows as lines of aligned columns. `align` has an "l" or an "r" for each column."""
    sides = [{"l": "left", "r": "right"}[side] for side in align]
    return tabulate(rows, tablefmt="plain", colalign=sides, disable_numparse=True).splitlines()


def human(count: float) -> str:
    """Format a count to three significant digits, such as 269K or 6.92B."""
    for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= size:
            return f"{count / size:.3g}{unit}"
    return f"{count:.0f}"


def human_bytes(count: float) -> str:
    """Format a number of bytes in decimal units, such as 80GB."""
    return f"{human(count).replace('B', 'G')}B"


def printable(text: str) -> str:
    """Replace control characters in data or generated text, as a terminal would act on them."""
    return "".join(c if c in "\n\t" or (c.isprintable() and c != "\ufffd") else "?" for c in text)
