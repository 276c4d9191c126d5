"""Puts the job that this task belongs to back in the queue."""

import os
import re
import signal
import time

from meshmoe.launch.rank import LaunchError
from meshmoe.launch.slurm import queue

# What `--signal` asks SLURM to send before the time limit. A pre-emption sends SIGTERM.
WARNING = signal.SIGUSR2


_PAUSES = 0, 2, 5, 10, 20, 30  # seconds before each try: a busy controller times out


def requeue_own_job() -> str | None:
    """Returns why not, if it was not."""
    env = os.environ
    job = name = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in env:
        name = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    obstacle = None
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            # scancel sends SIGTERM too, and a requeue would bring the job back.
            if not queue.is_running(job):
                return "SLURM is ending the job"
            queue.requeue(name)
            return None
        except LaunchError as error:
            obstacle = str(error)
            if re.search("disabled|Only batch", obstacle):
                break
    return obstacle
