"""Collects the doctor's findings, and formats them for the console and as a JSON file.

A check's line is shown as soon as it finishes, so the columns have fixed widths.
"""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from meshmoe.trainer.checks.result import Result, milliseconds
from meshmoe.trainer.errors import UserError

_MAX_NAMED_RANKS = 8


@dataclass
class Report:
    """The doctor's findings. Its fields are those of the JSON file."""

    versions: dict[str, str]
    device_type: str
    precision: str
    world_size: int
    ranks: dict[int, dict[str, Any]] = field(default_factory=dict)  # those that answered
    checks: list[dict[str, Any]] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    slow: list[dict[str, Any]] = field(default_factory=list)
    finished: bool = False
    seconds: float = 0.0

    @property
    def failed(self) -> list[str]:
        """The names of the checks that did not pass."""
        return [check["name"] for check in self.checks if not check["passed"]]

    def name_ranks(self, ranks: Collection[int]) -> str:
        """Return a phrase such as "ranks 1 (host-a), 5 (host-b)"."""
        names = [
            f"{rank} ({self.ranks[rank]['host']})" if rank in self.ranks else str(rank)
            for rank in sorted(ranks)[:_MAX_NAMED_RANKS]
        ]
        more = f" and {len(ranks) - _MAX_NAMED_RANKS} more" if len(ranks) > _MAX_NAMED_RANKS else ""
        noun = "ranks" if len(ranks) > 1 else "rank"
        return f"{noun} {', '.join(names)}{more}"

    def heading(self) -> list[str]:
        """Return the lines that precede the checks: the machine, and the column titles."""
        devices = " and ".join(sorted({about["device"] for about in self.ranks.values()}))
        versions = ", ".join(f"{name} {number}" for name, number in self.versions.items())
        ranks = f"{self.world_size} ranks" if self.world_size > 1 else "1 rank"
        return [
            f"doctor: {ranks} on {devices}, {self.precision}; {versions}",
            f"\n{'':<8}{'':<46}{'error':>8}{'bound':>9}{'time':>12}",
        ]

    def add(self, name: str, result: Result, culprits: Collection[int] = (), rate: str = "") -> str:
        """Record a check, and return its line."""
        message = result.message
        if culprits and self.world_size > 1:
            message = f"{self.name_ranks(culprits)}: {message}"
        row = {"name": name, "passed": result.passed, **asdict(result)}
        self.checks.append(row | {"message": message, "ranks": sorted(culprits), "rate": rate})
        error, bound = ("" if n is None else f"{n:.1e}" for n in (result.error, result.bound))
        if result.bound == 0 and result.passed:
            error, bound = "exact", ""
        time = "" if result.seconds is None else milliseconds(result.seconds)
        status = "ok" if result.passed else result.outcome.upper()
        line = f"{status:<8}{name:<46}{error:>8}{bound:>9}{time:>12}  {rate}".rstrip()
        return f"{line}\n{'':<8}{message}" if message else line

    def summary(self) -> list[str]:
        """Return the lines that follow the checks: what was skipped, stragglers and the verdict."""
        groups: dict[tuple[str, str], list[str]] = {}
        for name, reason in self.skipped.items():
            groups.setdefault(("/".join(name.split("/")[:2]), reason), []).append(name)
        lines = [""]
        for (kernel, reason), names in groups.items():
            what = names[0] if len(names) == 1 else f"{len(names)} of {kernel}"
            lines.append(f"skipped {what}: {reason}")
        lines += (
            f"SLOW    {self.name_ranks(entry['ranks'])}: {entry['message']}" for entry in self.slow
        )
        count, took = len(self.checks), f"in {self.seconds:.0f} s"
        if failed := self.failed:
            return [*lines, f"FAILED  {len(failed)} of {count} checks, {took}: {'; '.join(failed)}"]
        return [*lines, f"passed  all {count} checks, {took}"]

    def write(self, path: Path | None) -> None:
        """Write the JSON file, if there is one."""
        if path is None:
            return
        content = {"passed": self.finished and not self.failed, **asdict(self)}
        try:
            path.write_text(json.dumps(content, indent=1) + "\n")
        except OSError as error:
            raise UserError(f"--json: cannot write {path}: {error.strerror}.") from None
