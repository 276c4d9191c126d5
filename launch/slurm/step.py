"""Reads a task's rank, cores and rendezvous address from the variables that srun sets.

In SLURM's terms, each `srun` of a job starts a job step, and each process of a step is a task.
"""

import contextlib
import functools
import os
import re
import socket

from meshmoe.launch.rank import Rank
from meshmoe.launch.slurm.queue import node_address

# Rendezvous ports lie below Linux's ephemeral range, so no outgoing connection can hold one.
_FIRST_PORT = 20_000
_NUM_PORTS = 12_000
_PORT_STRIDE = 1_009  # between a job's steps, so that they miss the ports of neighbouring job ids


def in_job_step() -> bool:
    """Return whether srun started this process as a task.

    This is false in a batch script, and for a command typed in the shell of `srun --pty`.
    """
    # An srun typed in that shell passes the variable on to its tasks, but they have no terminal.
    if "SLURM_PTY_PORT" in os.environ:
        with contextlib.suppress(OSError):
            os.close(os.open("/dev/tty", os.O_RDONLY))
            return False
    return "SLURM_STEP_NUM_TASKS" in os.environ


def task_rank() -> Rank | None:
    """Return this task's rank. None outside srun, and for a lone task, which may spawn ranks."""
    if not in_job_step():
        return None
    env = os.environ
    num_tasks = int(env["SLURM_STEP_NUM_TASKS"])
    if num_tasks == 1:
        return None
    tasks_per_node = []  # SLURM writes [4, 4, 3] as "4(x2),3"
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"]):
        tasks_per_node += [int(tasks)] * int(repeats or 1)
    index, local_index = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
    return Rank(index, num_tasks, local_index, tasks_per_node[int(env["SLURM_NODEID"])])


def task_cores() -> int | None:
    """Return the cores that SLURM has given this rank, or None if it has not said."""
    if task_rank() is None:
        return None
    return int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) or None


def gpus_are_bound() -> bool:
    """Return whether SLURM binds GPUs to tasks, so that a rank sees only some of its node's."""
    env = os.environ
    bound = any(
        name in env for name in ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")
    )
    return (bound or "gpu" in env.get("SLURM_TRES_PER_TASK", "")) and task_rank() is not None


def attempt_id() -> str:
    """Return an id for this job step that changes whenever the job is requeued."""
    names = "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"
    return ".".join(os.environ.get(name, "0") for name in names)


def rendezvous_port() -> int:
    """Return `MASTER_PORT`, or else a port derived from the job's and the step's ids."""
    env = os.environ
    offset = int(env["SLURM_JOB_ID"]) + _PORT_STRIDE * int(env["SLURM_STEP_ID"])
    return int(env.get("MASTER_PORT") or _FIRST_PORT + offset % _NUM_PORTS)


def rendezvous_host() -> str:
    """Return `MASTER_ADDR`, or else the step's first node."""
    return os.environ.get("MASTER_ADDR") or _first_node(os.environ["SLURM_STEP_NODELIST"])


@functools.cache
def _first_node(node_list: str) -> str:
    """Return an address for the first node of a list such as `gpu[07-09,12],big1`."""
    name = re.sub(r"\[(\d+)[^]]*\]", r"\1", node_list).partition(",")[0]
    try:
        socket.getaddrinfo(name, None)
    except socket.gaierror:  # a node's name in SLURM need not be a host name
        return node_address(name)
    return name
