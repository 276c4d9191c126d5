"""`meshmoe train` as one of srun's tasks, in a submitted job or in the user's own script."""

import contextlib
import os
import signal
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

from meshmoe.launch import stop
from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.slurm import requeue
from meshmoe.trainer.cli.main import exit_status
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.metrics.folder import REQUEUED, replace_file


def run_submitted(submitted: dict[str, Any]) -> NoReturn:
    """What submitit calls. It has taken the signals, and would requeue without a save."""
    signal.signal(signal.SIGCONT, signal.SIG_DFL)

    def train() -> int:
        from meshmoe.trainer.config.schema import parse

        os.chdir(submitted["working_folder"])  # for relative paths, whatever a set-up line did
        config = parse(RunConfig, submitted["config"])
        return train_as_a_task(config, requeue_on=[requeue.WARNING, signal.SIGTERM])

    with stop.listening(speak=False):
        sys.exit(exit_status(train))


def train_as_a_task(config: RunConfig, requeue_on: Collection[int]) -> int:
    """A signal that comes during start-up is kept for the end of the first step."""
    with stop.listening(speak=False):
        from meshmoe.trainer.run.attempt import check_and_attempt

        ending, rank = check_and_attempt(config), rank_from_environment()
        # Any other status from another rank would have srun kill rank 0 before it has requeued.
        status = 0
        if ending.unfinished_at and (rank is None or rank.index == 0):
            status = 128 + ending.stop_signal
            if ending.stop_signal in requeue_on:
                obstacle = _requeue(config.run_dir, ending.unfinished_at)
                print(f"not requeued: {obstacle}" if obstacle else "requeued", flush=True)
                status = status if obstacle else 0
    for number in stop.SIGNALS:  # the requeue itself sends one
        signal.signal(number, signal.SIG_IGN)
    return status


def _requeue(run_dir: str | None, step: int) -> str | None:
    """Returns why not, if it was not."""
    if run_dir is None:
        return "without a run_dir the job would start again from step 1"
    record, job = Path(run_dir, REQUEUED), os.environ["SLURM_JOB_ID"]
    with contextlib.suppress(OSError, ValueError):
        last_job, last_step = record.read_text().split()
        if last_job == job and step <= int(last_step):
            return f"the job has come no further than step {last_step} since its last requeue"
    with contextlib.suppress(OSError):
        replace_file(record, f"{job} {step}\n".encode())
    return requeue.requeue_own_job()
