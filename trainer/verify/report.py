"""The differences that a comparison found, their bounds, and the verdict.

A verification passes only on evidence. It fails if it compared no gradients, and a difference or a
bound that is NaN or infinite counts as a mismatch.
"""

import math
from dataclasses import dataclass, field

from meshmoe.trainer import display

LOSS_BOUND = 1e-5
TENSOR_RTOL = 1e-4  # relative to the norm of the tensor that is compared
GLOBAL_RTOL = 1e-7  # relative to the norm of all tensors, for one whose norm is close to zero


def tensor_bound(tensor_norm: float, global_norm: float) -> float:
    """Return the largest L2 distance from the reference that a gradient or a weight may have."""
    return TENSOR_RTOL * tensor_norm + GLOBAL_RTOL * global_norm


@dataclass(frozen=True)
class Finding:
    """How far one quantity is from the reference in one step, and how far it may be."""

    quantity: str  # such as "loss", "gradient" or "weights"
    step: int  # 0 is before the first update
    difference: float
    bound: float
    parameter: str = ""  # the name of the parameter or buffer, if it is about one

    @property
    def ratio(self) -> float:
        """The difference as a multiple of its bound, or infinity if either is not finite."""
        if not (math.isfinite(self.difference) and math.isfinite(self.bound)):
            return math.inf
        if self.difference == 0:
            return 0.0
        return self.difference / self.bound if self.bound else math.inf

    @property
    def within_bound(self) -> bool:
        return self.ratio <= 1


@dataclass
class Report:
    """All findings of one comparison, in one precision."""

    findings: list[Finding] = field(default_factory=list)
    precision: str = "fp32"

    @property
    def passed(self) -> bool:
        """Whether gradients were compared, and every finding is within its bound."""
        return self._compared_gradients and all(f.within_bound for f in self.findings)

    @property
    def _compared_gradients(self) -> bool:
        return any(finding.quantity == "gradient" for finding in self.findings)

    def worst(self, quantity: str) -> Finding:
        """Return the finding for `quantity` that is largest relative to its bound."""
        return max((f for f in self.findings if f.quantity == quantity), key=lambda f: f.ratio)

    def table(self) -> list[str]:
        """Return lines with the worst finding for each quantity, and then the worst parameter."""
        rows = [("worst of", "step", "difference", "bound", "", "")]
        for quantity in dict.fromkeys(finding.quantity for finding in self.findings):
            worst = self.worst(quantity)
            figures = str(worst.step), f"{worst.difference:.1e}", f"{worst.bound:.1e}"
            status = "ok" if worst.within_bound else "DIFFERS"
            rows.append((quantity, *figures, status, worst.parameter))
        lines = display.table(rows, "lrrrll")
        if of_parameters := [finding for finding in self.findings if finding.parameter]:
            worst = max(of_parameters, key=lambda finding: finding.ratio)
            detail = f"{worst.quantity}, {worst.ratio:.2g} of its bound"
            lines += ["", f"worst parameter: {worst.parameter} ({detail})"]
        return lines

    def verdict(self) -> str:
        """Return the closing sentence. A low-precision comparison runs only once fp32 passes."""
        if not self._compared_gradients:
            return "FAILED: no gradients were compared, so this layout has not been verified."
        if self.precision == "fp32":
            if self.passed:
                return "PASSED: this layout learns what one process learns."
            return "FAILED: this layout does not learn what one process learns."
        if self.passed:
            both = f"in fp32 and in {self.precision}"
            return f"PASSED: this layout learns what one process learns, {both}."
        if any(f.quantity == "rounding alone" and not f.within_bound for f in self.findings):
            return f"FAILED: {self.precision} loses this model's gradient, even in one process."
        return (
            f"FAILED: in {self.precision} this run differs by more than rounding explains. "
            "To check its kernels one by one, run meshmoe doctor."
        )

    def lines(self) -> list[str]:
        """Return the table and the verdict."""
        return [*self.table(), self.verdict()]
