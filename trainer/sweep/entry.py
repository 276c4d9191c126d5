"""One job of a sweep, and what has become of it."""

import contextlib
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.curves import read_curves

if TYPE_CHECKING:  # it imports torch
    from meshmoe.trainer.run.resume import Start


@dataclass
class Entry:
    name: str
    job: Job | None = None  # None: its config was refused
    state: Literal["not started", "queued", "stopped", "failed", "finished"] = "not started"
    loss: float | None = None
    evaluated: bool = False  # whether the loss is an evaluation's
    tokens_per_second: float | None = None
    error: str = ""
    warnings: list[str] = field(default_factory=list)
    idle: dict[str, str] = field(default_factory=dict)  # keys that do nothing in it, and why

    @property
    def folder(self) -> Path:
        assert self.job is not None and self.job.config.run_dir is not None
        return Path(self.job.config.run_dir)

    def fail(self, error: str) -> None:
        self.state, self.error = "failed", error
        sys.stdout.flush()
        print(f"error: job {self.name} failed: {error}", file=sys.stderr, flush=True)

    def expect(self, start: "Start", *, sets_precision: bool) -> None:
        """Take note of where the job would start. Refuse a result that another command made."""
        assert self.job is not None
        self.warnings = start.warnings
        if start.state is None or start.origin != "run_dir" or start.state.step < self.job.steps:
            return
        changes = [
            one for one in start.changes if sets_precision or not one.startswith("precision")
        ]
        if start.state.step > self.job.steps:
            changes.append(f"train.steps: {start.state.step} -> {self.job.steps}")
        if changes:
            raise UserError(
                "\n  ".join([f"{self.folder} has finished with other settings:", *changes])
                + "\nGo back to what it had, or choose another run_dir, with "
                "checkpoint.resume_from to branch."
            )

    def collect(self) -> bool:
        """Take the results from the folder, if the run there has reached its last step."""
        assert self.job is not None
        with contextlib.suppress(UserError):  # a damaged one is for the job itself to deal with
            for path in list(history.saved_steps(self.folder).values())[:1]:
                if (saved := Checkpoint.open(path).state).step >= self.job.steps:
                    self.state, self.evaluated = "finished", saved.eval_loss is not None
                    self.loss = saved.eval_loss if self.evaluated else saved.loss
                    self.tokens_per_second = read_curves(self.folder).usual_speed()
                    if saved.diverged or None in (self.loss, saved.loss):
                        self.loss = None
                        self.fail("its last loss is not finite.")
                    return True
        return False
