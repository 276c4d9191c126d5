"""Trains as one task of an srun, in a job that meshmoe submitted or in a user's batch script.

When SLURM signals the time limit or a pre-emption, the run saves a checkpoint and stops. Rank 0
then requeues the job, which resumes from that checkpoint.
"""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Collection
from typing import Any, NoReturn

from meshmoe.launch import stop
from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.slurm import queue
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.files import replace_file
from meshmoe.trainer.metrics.folder import REQUEUED
from meshmoe.trainer.run.exit_status import exit_status
from meshmoe.trainer.stores import locate, os_errors

logger = logging.getLogger(__name__)


def run_submitted(submitted: dict[str, Any]) -> NoReturn:
    """Train with a submitted config. submitit calls this in every task of the job."""
    # submitit has installed signal handlers that would requeue without saving. Replace them.
    signal.signal(signal.SIGCONT, signal.SIG_DFL)

    def train() -> int:
        from meshmoe.trainer.config.schema import parse

        os.chdir(submitted["working_folder"])  # for relative paths, even if a setup line ran `cd`
        config = parse(RunConfig, submitted["config"])
        return train_under_srun(config, requeue_on=[queue.TIME_LIMIT_SIGNAL, signal.SIGTERM])

    with stop.listening(show_hint=False):
        sys.exit(exit_status(train))


def train_under_srun(config: RunConfig, requeue_on: Collection[int]) -> int:
    """Train, requeue the job if a signal in `requeue_on` stopped it, and return the exit status.

    A signal that arrives during start-up takes effect at the end of the first step.
    """
    with stop.listening(show_hint=False):
        from meshmoe.trainer.run.attempt import check_and_train

        ending = check_and_train(config)
        rank = rank_from_environment()
        # The other ranks exit 0, or srun would kill rank 0 before it has requeued the job.
        status = 0
        if ending.unfinished_at and (rank is None or rank.index == 0):
            status = 128 + ending.stop_signal
            if ending.stop_signal in requeue_on:
                if obstacle := _requeue(config.run_dir, ending.unfinished_at):
                    logger.info("not requeued: %s", obstacle)
                else:
                    logger.info("requeued")
                    status = 0
    for number in stop.SIGNALS:  # requeueing makes SLURM send one more
        signal.signal(number, signal.SIG_IGN)
    return status


def _requeue(run_dir: str | None, step: int) -> str | None:
    """Requeue this job if it has made progress. Return None, or the reason why it was not."""
    if run_dir is None:
        return "without a run_dir the job would start again from step 1"
    record, job_id = locate(run_dir) / REQUEUED, os.environ["SLURM_JOB_ID"]
    with contextlib.suppress(OSError, ValueError), os_errors(record):
        last_job_id, last_step = record.read_text().split()
        if last_job_id == job_id and step <= int(last_step):
            return f"the job has come no further than step {last_step} since its last requeue"
    with contextlib.suppress(OSError):
        replace_file(record, f"{job_id} {step}\n".encode())
    return queue.requeue_current_job()
