"""The result of a check, and how the results of several tensors, cases or ranks combine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

Outcome = Literal[
    "passed",
    "wrong",  # the error exceeds its bound
    "failed",  # it raised an exception
    "crashed",  # its process died
    "hung",
    "untried",  # the machine, not the kernel, was at fault: out of memory, say
    "skipped",  # the kernel does not support this device or case
]


@dataclass(frozen=True)
class Result:
    """The outcome of one check. Its fields are written to the cache and to the doctor's JSON."""

    outcome: Outcome
    error: float | None = None  # relative, of the tensor that came nearest to its bound
    bound: float | None = None
    seconds: float | None = None  # forward and backward
    message: str = ""

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def fraction_of_bound(self) -> float:
        return self.error / self.bound if self.error and self.bound else 0.0


def combined(results: Sequence[Result]) -> Result:
    """Return the first failure, or else the pass nearest to its bound, with the longest time."""
    failures = [result for result in results if not result.passed]
    if failures:
        return min(failures, key=lambda result: result.outcome == "untried")
    times = [result.seconds for result in results if result.seconds is not None]
    nearest = max(results, key=lambda result: result.fraction_of_bound)
    return replace(nearest, seconds=max(times, default=None))


def milliseconds(seconds: float) -> str:
    decimals = 0 if seconds >= 0.1 else 2
    return f"{seconds * 1e3:.{decimals}f} ms"
