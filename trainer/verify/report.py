"""Differences, their bounds, and the verdict."""

import math
from dataclasses import dataclass, field

LOSS_BOUND = 1e-5
OWN_NORM_SHARE = 1e-4
GLOBAL_NORM_SHARE = 1e-7


def tensor_bound(own_norm: float, global_norm: float) -> float:
    return OWN_NORM_SHARE * own_norm + GLOBAL_NORM_SHARE * global_norm


@dataclass(frozen=True)
class Finding:
    what: str
    step: int
    difference: float
    bound: float
    parameter: str = ""

    @property
    def share(self) -> float:
        """Of the bound. Anything that is not a number is as bad as can be."""
        if self.difference == 0:
            return 0.0
        share = self.difference / self.bound if self.bound else math.inf
        return math.inf if math.isnan(share) else share


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    precision: str = "fp32"

    @property
    def passed(self) -> bool:
        return all(finding.share <= 1 for finding in self.findings)

    def worst(self, what: str) -> Finding:
        return max((f for f in self.findings if f.what == what), key=lambda f: f.share)

    def table(self) -> list[str]:
        lines = [f"{'worst of':<17}{'step':>4}  {'difference':>10}  {'bound':>8}"]
        for what in dict.fromkeys(finding.what for finding in self.findings):
            f = self.worst(what)
            verdict = "ok" if f.share <= 1 else "DIFFERS"
            figures = f"{f.step:>4}  {f.difference:>10.1e}  {f.bound:>8.1e}"
            lines.append(f"{what:<17}{figures}  {verdict:<7}  {f.parameter}".rstrip())
        worst = max((f for f in self.findings if f.parameter), key=lambda f: f.share)
        share = f"{worst.share:.2g} of its bound"
        return [*lines, "", f"worst parameter: {worst.parameter} ({worst.what}, {share})"]

    def verdict(self) -> str:
        """A comparison in low precision follows one in fp32 that has passed."""
        if self.precision == "fp32":
            outcome = (
                "PASSED: this layout learns"
                if self.passed
                else "FAILED: this layout does not learn"
            )
            return f"{outcome} what one process learns."
        if self.passed:
            both = f"in fp32 and in {self.precision}"
            return f"PASSED: this layout learns what one process learns, {both}."
        if self.worst("rounding alone").share > 1:
            return f"FAILED: {self.precision} loses this model's gradient, even in one process."
        return (
            f"FAILED: in {self.precision} this run differs by more than rounding explains. "
            "To check its kernels one by one, run meshmoe doctor."
        )

    def lines(self) -> list[str]:
        return [*self.table(), self.verdict()]
