"""Running as one of a launcher's ranks: torchrun's or srun's."""

import functools
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from meshmoe.launch.rank import LaunchError, Rank
from meshmoe.launch.slurm import step

# Takes a host, a port and a timeout, and returns a client of the store that is there.
Connect = Callable[[str, int, timedelta], Any]

# Ranks may start minutes apart, even where a collective should take seconds.
LEAST_TIME_TO_MEET = timedelta(minutes=5)


def rank_from_environment() -> Rank | None:
    """This process's place, if srun, or a launcher with torchrun's variables, started it."""
    env = os.environ
    if not _has_torchruns_variables():
        return step.task_rank()
    index, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
    local_index = int(env.get("LOCAL_RANK", index))
    task = step.task_rank()  # a container's hook sets the others from SLURM's, but not this one
    local_size = task.local_size if task and task.world_size == world_size else world_size
    return Rank(index, world_size, local_index, int(env.get("LOCAL_WORLD_SIZE", local_size)))


def _has_torchruns_variables() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def hosted_by_first_rank() -> bool:
    """srun brings no store, so rank 0 opens one as soon as any of its threads needs it."""
    return not _has_torchruns_variables() and step.task_rank() is not None


def store_address() -> tuple[str, int]:
    if hosted_by_first_rank():
        return step.meeting_host(), step.meeting_port()
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def listen(host: str, port: int) -> socket.socket:
    """On every interface, unless told loopback: on a node, its own name may resolve to that."""
    local = host in ("127.0.0.1", "localhost")
    both = not local and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            ("127.0.0.1" if local else "", port),
            family=socket.AF_INET6 if both else socket.AF_INET,
            dualstack_ipv6=both,
            backlog=socket.SOMAXCONN,
        )
    except OSError as error:
        raise LaunchError(
            f"The ranks cannot meet on port {port} of {host}: {os.strerror(error.errno or 0)}. "
            "Submit again, or export MASTER_PORT."
        ) from None


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def store_outlives_ranks() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


@functools.cache
def key_prefix(connect: Connect) -> str:
    """For this attempt's keys: torchrun's store still has those of the ranks that it restarted.

    Its own count of restarts differs between nodes, so rank 0 tells each rank that takes a ticket.
    """
    rank = rank_from_environment()
    if hosted_by_first_rank():
        return f"meshmoe/{step.identity()}"
    if rank is None or not store_outlives_ranks():
        return "meshmoe"
    store = connect(*store_address(), LEAST_TIME_TO_MEET)
    if rank.index:
        prefix = store.get(f"meshmoe/ticket/{store.add('meshmoe/tickets', 1)}").decode()
        store.add(f"{prefix}/told", 1)
        return prefix
    prefix, served = f"meshmoe/{store.add('meshmoe/attempts', 1)}", 0
    deadline = time.monotonic() + LEAST_TIME_TO_MEET.total_seconds()
    while (missing := rank.world_size - 1 - store.add(f"{prefix}/told", 0)) > 0:
        if time.monotonic() > deadline:
            raise RuntimeError(f"{missing} of {rank.world_size} ranks have not started in time.")
        for ticket in range(served + 1, (served := store.add("meshmoe/tickets", 0)) + 1):
            store.set(f"meshmoe/ticket/{ticket}", prefix)
        time.sleep(0.05)
    return prefix
