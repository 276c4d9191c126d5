"""What came of a check."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

# wrong: outside its bound. failed: it raised. untried: the machine, not the kernel, was the cause.
# skipped: the kernel is not made for this device or case.
Outcome = Literal["passed", "wrong", "failed", "crashed", "hung", "untried", "skipped"]


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    error: float | None = None  # relative, of the tensor that came nearest to its bound
    bound: float | None = None
    seconds: float | None = None  # forward and backward
    message: str = ""

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def share_of_bound(self) -> float:
        return self.error / self.bound if self.error and self.bound else 0.0


def combined(results: Sequence[Result]) -> Result:
    """Return the first failure, or else the pass nearest to its bound, with the longest time."""
    failures = [result for result in results if not result.passed]
    if failures:
        return min(failures, key=lambda result: result.outcome == "untried")
    times = [result.seconds for result in results if result.seconds is not None]
    nearest = max(results, key=lambda result: result.share_of_bound)
    return replace(nearest, seconds=max(times, default=None))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 2}f} ms"
