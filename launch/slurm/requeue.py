"""Puts the job that this task belongs to back in the queue."""

import os
import signal

from launch.rank import LaunchError
from launch.slurm import queue

# What `--signal` asks SLURM to send before the time limit. A pre-emption sends SIGTERM.
WARNING = signal.SIGUSR2


def requeue_own_job() -> str | None:
    """Returns why not, if it was not."""
    env = os.environ
    job = env["SLURM_JOB_ID"]
    try:
        # scancel sends SIGTERM too, and a requeue would bring the job back.
        if not queue.is_running(job):
            return "SLURM is ending the job"
        if "SLURM_ARRAY_TASK_ID" in env:
            job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
        queue.requeue(job)
    except LaunchError as error:
        return str(error)
    return None
