"""Runs one task of `meshmoe prepare` inside its SLURM job, without importing torch."""

import os
import signal
import sys
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from meshmoe.launch.slurm import queue
from meshmoe.trainer.data.prepare.folder import open_folder
from meshmoe.trainer.data.prepare.progress import record_sizes
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import writing_to
from meshmoe.trainer.run.exit_status import exit_status
from meshmoe.trainer.stores import locate


class Submission(NamedTuple):
    """What a job is given."""

    command: Callable[[], int]
    out: str
    parts: range  # the indices of the task's parts


class _TimeLimit(BaseException):
    """SLURM has warned of the job's time limit."""


def run_submitted(submission: Submission) -> NoReturn:
    """Run the task. submitit calls this in the job."""
    # These replace submitit's handlers. An exception lets the task abort its uploads.
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(queue.TIME_LIMIT_SIGNAL, _raise_time_limit)
    print("meshmoe: prepare", flush=True)  # a requeued job appends to its log
    status = exit_status(lambda: _run_or_requeue(submission))
    sys.stdout.flush()
    os._exit(status)


def _raise_time_limit(number: int, frame: object) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)
    raise _TimeLimit


def _run_or_requeue(submission: Submission) -> int:
    """Run the command. At the time limit, requeue the job if this attempt has written a shard."""
    at_start = None
    try:
        at_start = _progress(submission)
        return submission.command()
    except _TimeLimit:
        obstacle: str | None = "it wrote no shard in that time"
    if at_start is not None and _progress(submission) != at_start:
        obstacle = queue.requeue_current_job()
    if obstacle:
        raise UserError(
            f"This task reached its time limit, and is not requeued: {obstacle}. Raise "
            "hydra.launcher.timeout_min or --tasks."
        )
    return 0


def _progress(submission: Submission) -> dict[str, int]:
    folder = open_folder(locate(submission.out, "--out"))
    with writing_to(folder.path):
        return record_sizes(folder, submission.parts)
