"""Queries and requeues jobs through SLURM's commands.

Nothing here uses `sacct`, because many clusters run without accounting.
"""

import os
import re
import signal
import subprocess
import time
from typing import NamedTuple

from meshmoe.launch.rank import LaunchError

# What `sbatch --signal` asks SLURM to send before the time limit. A pre-emption sends SIGTERM.
TIME_LIMIT_SIGNAL = signal.SIGUSR2

_COMMAND_TIMEOUT_SECONDS = 60
_REQUEUE_BACKOFF_SECONDS = 0, 2, 5, 10, 20, 30  # before each try, as a busy controller times out
_FINAL_STATES = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}


class Status(NamedTuple):
    """A job's state and the reason for it, as squeue shows them."""

    state: str
    reason: str = ""

    @property
    def active(self) -> bool:
        """Whether the job is running or may still run."""
        return self.state not in _FINAL_STATES


# The status of a job that squeue no longer lists. SLURM purges a job some minutes after it ends.
PURGED = Status("COMPLETED", "purged")


def run_command(*command: str, stdin: str | None = None) -> str:
    """Run a SLURM command and return its output. Raise `LaunchError` if it fails."""
    # A user's default filters would hide jobs, which would then count as ended.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SINFO_"))}
    timeout = _COMMAND_TIMEOUT_SECONDS
    try:
        result = subprocess.run(
            command, input=stdin, env=env, capture_output=True, text=True, timeout=timeout
        )
    except FileNotFoundError:
        raise LaunchError(
            f"{command[0]} is not on the path, so this is not a node of a SLURM cluster. "
            "hydra.launcher.dry_run=true shows the batch script without one."
        ) from None
    except subprocess.TimeoutExpired:
        raise LaunchError(f"{command[0]} gave no answer in {timeout} s.") from None
    if result.returncode:
        raise LaunchError(f"SLURM refuses: {result.stderr.strip() or result.stdout.strip()}")
    return result.stdout


def my_jobs() -> dict[str, Status]:
    """Return this user's jobs by id, with a separate entry for each job of an array."""
    output = run_command("squeue", "--me", "--all", "-h", "-r", "-t", "all", "-o", "%i|%T|%r")
    rows = (line.strip().split("|", 2) for line in output.splitlines() if "|" in line)
    return {job_id: Status(*status) for job_id, *status in rows}


def node_address(name: str) -> str:
    """Return the address that SLURM has configured for a node."""
    match = re.search(r"NodeAddr=(\S+)", run_command("scontrol", "show", "node", name))
    return match[1] if match else name


def has_gpus(partitions: str | None) -> bool:
    """Return whether a node of these comma-separated partitions, or of the default, has a GPU."""
    for line in run_command("sinfo", "-h", "-o", "%P|%G").split():
        name, gres = line.split("|")
        # sinfo marks the default partition with a star.
        selected = name.rstrip("*") in partitions.split(",") if partitions else name.endswith("*")
        if selected and "gpu" in gres:
            return True
    return False


def requeue_current_job() -> str | None:
    """Requeue the job that this task belongs to. Return None, or the reason why it was not."""
    env = os.environ
    job_id = name = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in env:
        name = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    obstacle = None
    for pause in _REQUEUE_BACKOFF_SECONDS:
        time.sleep(pause)
        try:
            # scancel also sends SIGTERM, and a requeue would bring the cancelled job back.
            if not _is_running(job_id):
                return "SLURM is ending the job"
            run_command("scontrol", "requeue", name)
            return None
        except LaunchError as error:
            obstacle = str(error)
            if re.search("disabled|Only batch", obstacle):  # a retry would not help
                break
    return obstacle


def _is_running(job_id: str) -> bool:
    # An array has the id of its last job, so squeue may list the array's other jobs too.
    rows = run_command("squeue", "-h", "-r", "-j", job_id, "-o", "%A|%T").split()
    return f"{job_id}|RUNNING" in rows
