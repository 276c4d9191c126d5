"""The table that ends a sweep."""

import math
from collections.abc import Iterator, Sequence

from meshmoe.trainer.sweep.entry import Entry

_MOST_OF_AN_ERROR = 100


def _gist(error: str) -> str:
    lines = error.splitlines() or [""]
    if any(line.startswith("Traceback") for line in lines):
        raised = [line for line in lines[2:] if not line.startswith((" ", "srun:", "slurmstepd"))]
        lines = [f"{lines[0]} {raised[0]}"] if raised else lines
    return lines[0][:_MOST_OF_AN_ERROR]


def _row(entry: Entry) -> tuple[str, str, str, str]:
    if entry.state != "finished":
        return entry.name, "", "", f"FAILED: {_gist(entry.error)}" if entry.error else entry.state
    speed = "" if entry.tokens_per_second is None else f"{entry.tokens_per_second:,.0f}"
    return entry.name, f"{entry.loss:.4f}", speed, "" if entry.evaluated else "(training loss)"


def table(entries: Sequence[Entry]) -> Iterator[str]:
    """Best first."""
    ranked = sorted(entries, key=lambda entry: math.inf if entry.loss is None else entry.loss)
    rows = [("job", "final loss", "tokens/s", ""), *map(_row, ranked)]
    width, speeds = (max(len(row[column]) for row in rows) for column in (0, 2))
    for name, loss, speed, remark in rows:
        yield f"{name:<{width}}  {loss:>10}  {speed:>{speeds}}  {remark}".rstrip()
