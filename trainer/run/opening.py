"""What rank 0 does as a run opens: it claims and tidies the folder, and starts the log."""

import contextlib
import logging
from pathlib import Path

from meshmoe._logging import ON_STDOUT
from meshmoe.models.build import meta_model
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.summary import data_notes, describe_data
from meshmoe.trainer.engine.loop import Run
from meshmoe.trainer.files import lease_folder, lock_folder, writing_to
from meshmoe.trainer.metrics import folder as run_folder
from meshmoe.trainer.metrics.fine_tuning import describe_fine_tuning
from meshmoe.trainer.metrics.log import RunLog
from meshmoe.trainer.metrics.mirror import Mirror
from meshmoe.trainer.metrics.summary import describe_run, notes
from meshmoe.trainer.run.resume import Start, require_run_dir
from meshmoe.trainer.stores import Location, locate

logger = logging.getLogger(__name__)


def folder_of(run: Run) -> Location:
    """Return the folder of a run that has claimed one."""
    assert run.job.config.run_dir is not None
    return locate(run.job.config.run_dir)


def claim_folder(job: Job, stack: contextlib.ExitStack) -> tuple[Job, bool, Mirror | None]:
    """Create and lock the run's folder. Return the job in it, and whether locks work there.

    A folder in an object store also gets a local mirror.
    """
    require_run_dir(job.config.run_dir)
    folder = run_folder.create(job.config.run_dir)
    if isinstance(folder, Path):
        return job.in_folder(str(folder)), stack.enter_context(lock_folder(folder)), None
    mirror = Mirror(folder, stack.enter_context(lease_folder(folder)))
    return job.in_folder(str(folder)), True, stack.enter_context(mirror)


def tidy_folder(folder: Location, start: Start, has_lock: bool) -> list[str]:
    """Delete unfinished checkpoints, move damaged ones aside, and return what to warn of."""
    with writing_to(folder):
        history.clear_unfinished(folder)
        warnings = [f"moved aside as {history.quarantine(path)}" for path in start.damaged]
    if not has_lock:
        warnings.append("this file system has no locks, so a second run here is not refused")
    return warnings


def open_log(run: Run, start: Start, mirror: Mirror | None) -> RunLog:
    """Open the run's log where `start` leaves off."""
    state = start.state
    tokens = state.tokens if state else 0
    # A run that resumes from another run's checkpoint is a new run in wandb.
    wandb_id = state.wandb_id if state and start.origin == "run_dir" else None
    return RunLog(run.job, mirror or Path(str(folder_of(run))), run.start.step, tokens, wandb_id)


def log_summary(run: Run, start: Start, weight_notes: list[str], warnings: list[str]) -> None:
    """Log the block with which a run opens: its model, layout and data, and where it starts."""
    job, model, config = run.job, run.stepper.model, run.job.config
    remarks = [*weight_notes, *notes(job)]
    for key in ("resume_from", "init_from"):
        if start.origin == "run_dir" and getattr(config.checkpoint, key):
            remarks.append(f"checkpoint.{key} is passed over: the run has checkpoints of its own")
    remarks += data_notes(job, run.corpus)

    data = list(describe_data(job, run.corpus, run.start))
    parameters = meta_model(config.model).count_parameters()
    data = [*describe_fine_tuning(job, model.meta_model), *data]
    lines = [describe_run(job, parameters, model.selection.by_key(), data)]
    lines += [f"note     {remark}" for remark in remarks]
    lines.append(f"folder   {folder_of(run)}")
    if start.checkpoint is None:
        if config.model.path:
            commit = f", at commit {config.model.revision}" if config.model.revision else ""
            lines.append(f"starts   with the weights of {config.model.path}{commit}")
    elif start.state is None:
        lines.append(f"starts   with the weights of {start.checkpoint.folder}")
    else:
        lines.append(f"resumes  after step {start.position.step} of {start.checkpoint.folder}")
    logger.info("\n".join([*lines, ""]))
    for warning in [*start.warnings, *warnings]:
        logger.warning(warning, extra=ON_STDOUT)
