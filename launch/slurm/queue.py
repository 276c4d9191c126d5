"""SLURM's own commands. None of them needs accounting, which many clusters lack."""

import os
import re
import subprocess
from typing import NamedTuple

from meshmoe.launch.rank import LaunchError

_SECONDS_TO_ANSWER = 60
_OVER = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}


class Status(NamedTuple):
    state: str
    reason: str = ""

    @property
    def active(self) -> bool:
        return self.state not in _OVER


# SLURM forgets a job some minutes after its end.
FORGOTTEN = Status("COMPLETED", "forgotten")


def ask(*command: str, text: str | None = None) -> str:
    # A user's own filters would hide jobs, which would then count as over.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SINFO_"))}
    try:
        result = subprocess.run(
            command, input=text, env=env, capture_output=True, text=True, timeout=_SECONDS_TO_ANSWER
        )
    except FileNotFoundError:
        raise LaunchError(
            f"{command[0]} is not on the path: this is no node of a SLURM cluster. "
            "hydra.launcher.dry_run=true shows the batch script without one."
        ) from None
    except subprocess.TimeoutExpired:
        raise LaunchError(f"{command[0]} gave no answer in {_SECONDS_TO_ANSWER} s.") from None
    if result.returncode:
        raise LaunchError(f"SLURM refuses: {result.stderr.strip() or result.stdout.strip()}")
    return result.stdout


def my_jobs() -> dict[str, Status]:
    """By id, with each job of an array on its own."""
    lines = ask("squeue", "--me", "--all", "-h", "-r", "-t", "all", "-o", "%i|%T|%r").splitlines()
    rows = (line.strip().split("|", 2) for line in lines if "|" in line)
    return {job: Status(*status) for job, *status in rows}


def is_running(job_id: str) -> bool:
    # The id of an array's last job is also the array's, so squeue may list the others.
    return f"{job_id}|RUNNING" in ask("squeue", "-h", "-r", "-j", job_id, "-o", "%A|%T").split()


def requeue(job_id: str) -> None:
    ask("scontrol", "requeue", job_id)


def node_address(name: str) -> str:
    found = re.search(r"NodeAddr=(\S+)", ask("scontrol", "show", "node", name))
    return found[1] if found else name


def has_gpus(partition: str | None) -> bool:
    """Whether any node of these partitions does. None: the default one."""
    rows = (line.split("|") for line in ask("sinfo", "-h", "-o", "%P|%G").split())
    chosen = (partition or "").split(",")
    return any(
        "gpu" in resources and (name.rstrip("*") in chosen if partition else name.endswith("*"))
        for name, resources in rows
    )
