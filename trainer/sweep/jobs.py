"""One job of a sweep: as the sweeper proposes it, its name and folder, and its outcome."""

import contextlib
import hashlib
import logging
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.format import RunState
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import to_plain
from meshmoe.trainer.config.slurm import SlurmConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.jsonl import read_curves
from meshmoe.trainer.stores import Location, absolute, locate

if TYPE_CHECKING:  # it imports torch
    from meshmoe.trainer.run.resume import Start

logger = logging.getLogger(__name__)

_MAX_NAME_BYTES = 120  # a wandb group's name may have 128


@dataclass(frozen=True)
class Proposal:
    """A job that the sweeper has proposed, before its config is validated."""

    swept: dict[str, str]  # its value of each swept key
    # Takes the job's folder, once that is known, and the keys to reset to their defaults. Returns
    # the run's config and the SLURM settings (None to run locally), or raises `UserError`.
    resolve: Callable[[str | None, Collection[str]], tuple[RunConfig, SlurmConfig | None]]


def job_name(swept: Mapping[str, str]) -> str:
    """Return a name such as `optimizer.lr=0.001,router=softmax`."""
    return ",".join(f"{key}={value}" for key, value in swept.items())


def folder_name(name: str) -> str:
    """Make a name safe for a folder. A changed name gets a hash, so `a/b` and `a_b` stay apart."""
    safe = re.sub(r"[^\w.,=+-]+", "_", name)
    if safe == name and len(name.encode()) <= _MAX_NAME_BYTES:
        return name
    suffix = "~" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return safe.encode()[: _MAX_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix


def with_job_folder(
    config: RunConfig, swept: Mapping[str, str], sweep_folder: Location
) -> RunConfig:
    """Return the config with the job's `run_dir`, and its name and group in wandb.

    If nothing is swept, the only job runs in the sweep's folder itself.
    """
    parent = absolute(config.run_dir, "run_dir") if config.run_dir else sweep_folder
    name = job_name({key: value for key, value in swept.items() if key != "run_dir"})
    tracker = config.logger
    if tracker.kind == "wandb" and swept:
        run_name = tracker.name
        if "logger.name" not in swept:
            run_name = f"{tracker.name or ''} {name}".strip()
        group = tracker.group or folder_name(sweep_folder.name)
        tracker = replace(tracker, name=run_name or None, group=group)
    return replace(config, run_dir=str(parent / folder_name(name)), logger=tracker)


@dataclass
class Trial:
    """A job's progress and result, which become one row of the sweep's table."""

    name: str
    job: Job | None = None  # None if its config was refused
    state: Literal["not started", "queued", "stopped", "failed", "finished"] = "not started"
    loss: float | None = None
    is_eval_loss: bool = False
    tokens_per_second: float | None = None
    error: str = ""
    warnings: list[str] = field(default_factory=list)
    unused_keys: dict[str, str] = field(default_factory=dict)  # with why each has no effect

    @property
    def folder(self) -> Location:
        assert self.job is not None and self.job.config.run_dir is not None
        return locate(self.job.config.run_dir)

    def fail(self, error: str) -> None:
        """Mark the job as failed, and report it at once."""
        self.state, self.error = "failed", error
        logger.error("job %s failed: %s", self.name, error)

    def check_start(self, start: "Start", *, explicit_precision: bool) -> None:
        """Refuse a folder whose run has finished with other settings than the job's.

        The sweep would skip such a job, and rank a result that its command did not produce.
        """
        assert self.job is not None
        self.warnings = start.warnings
        if start.state is None or start.origin != "run_dir" or not self._has_finished(start.state):
            return
        changes = list(start.changes)
        if not explicit_precision:  # `auto` may resolve differently on the machine that checks
            changes = [change for change in changes if not change.startswith("precision")]
        if start.state.step > self.job.steps:
            changes.append(f"train.steps: {start.state.step} -> {self.job.steps}")
        if changes:
            raise UserError(
                "\n  ".join([f"{self.folder} has finished with other settings:", *changes])
                + "\nGo back to what it had, or choose another run_dir, with "
                "checkpoint.resume_from to branch."
            )

    def _has_finished(self, saved: RunState) -> bool:
        """Return whether the run has taken its last step, or the job's callbacks have ended it."""
        assert self.job is not None
        if (
            saved.stop_reason
            and saved.config["callbacks"] == to_plain(self.job.config)["callbacks"]
        ):
            return True
        return saved.step >= self.job.steps

    def read_result(self) -> bool:
        """Read the result from the job's folder. Return False if the run there is unfinished."""
        assert self.job is not None
        with contextlib.suppress(
            UserError
        ):  # a damaged checkpoint is for the job's resume to handle
            newest = next(iter(history.saved_steps(self.folder).values()), None)
            if newest is None:
                return False
            saved = Checkpoint.open(newest).state
            if not self._has_finished(saved):
                return False
            self.state = "finished"
            self.is_eval_loss = saved.eval_loss is not None
            self.loss = saved.eval_loss if self.is_eval_loss else saved.loss
            self.tokens_per_second = read_curves(self.folder).median("tokens_per_second")
            if saved.diverged or saved.loss is None:
                self.loss = None
                self.fail("its last loss is not finite.")
            return True
        return False
