"""What srun tells a task."""

import contextlib
import functools
import os
import re
import socket

from meshmoe.launch.rank import Rank
from meshmoe.launch.slurm.queue import node_address

# Below the ports that Linux hands out by itself.
_FIRST_PORT, _PORTS, _PORTS_BETWEEN_STEPS = 20_000, 12_000, 1_009


def in_a_step() -> bool:
    """Whether srun started this process. A batch script has no step, and a shell is no task."""
    if "SLURM_PTY_PORT" in os.environ:  # which the tasks of an srun typed in that shell inherit
        with contextlib.suppress(OSError):
            os.close(os.open("/dev/tty", os.O_RDONLY))
            return False
    return "SLURM_STEP_NUM_TASKS" in os.environ


def task_rank() -> Rank | None:
    """None for a lone task too, which may start ranks of its own."""
    env = os.environ
    if not in_a_step() or (tasks := int(env["SLURM_STEP_NUM_TASKS"])) == 1:
        return None
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # "4(x2),3"
    by_node = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]
    index, local_index = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
    return Rank(index, tasks, local_index, by_node[int(env["SLURM_NODEID"])])


def task_cores() -> int | None:
    return int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) or None if task_rank() else None


def gpus_are_bound() -> bool:
    """Whether a task may be shown only some of its node's GPUs."""
    env = os.environ
    asked = {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"} & env.keys()
    return (bool(asked) or "gpu" in env.get("SLURM_TRES_PER_TASK", "")) and task_rank() is not None


def identity() -> str:
    """Of this step, in this attempt of the job."""
    names = "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"
    return ".".join(os.environ.get(name, "0") for name in names)


def meeting_port() -> int:
    env = os.environ
    own = int(env["SLURM_JOB_ID"]) + _PORTS_BETWEEN_STEPS * int(env["SLURM_STEP_ID"])
    return int(env.get("MASTER_PORT") or _FIRST_PORT + own % _PORTS)


def meeting_host() -> str:
    return os.environ.get("MASTER_ADDR") or _first_node(os.environ["SLURM_STEP_NODELIST"])


@functools.cache
def _first_node(nodes: str) -> str:
    """Of a list such as `gpu[07-09,12],big1`."""
    name = re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]
    try:
        socket.getaddrinfo(name, None)
    except socket.gaierror:  # a node's name in SLURM need not be a host's
        return node_address(name)
    return name
