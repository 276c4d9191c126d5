"""Finds a rank's position and its rendezvous store when torchrun or srun has started it.

The store is torch's key-value `TCPStore`. torchrun's agent usually hosts it, and then it outlives
the ranks and their restarts. srun brings none, so there rank 0 hosts it.
"""

import functools
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from meshmoe.launch.rank import LaunchError, Rank
from meshmoe.launch.slurm import step

# Takes a host, a port and a timeout, and returns a client of the store at that address.
Connect = Callable[[str, int, timedelta], Any]

# Ranks may start minutes apart, even where a collective should take seconds.
MIN_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)


def rank_from_environment() -> Rank | None:
    """Return this process's rank if srun, or a launcher with torchrun's variables, started it."""
    env = os.environ
    if not _has_torchrun_variables():
        return step.task_rank()
    index, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
    local_index = int(env.get("LOCAL_RANK", index))
    # A container's hook may derive the other variables from SLURM's, but not LOCAL_WORLD_SIZE.
    task = step.task_rank()
    local_size = task.local_size if task and task.world_size == world_size else world_size
    return Rank(index, world_size, local_index, int(env.get("LOCAL_WORLD_SIZE", local_size)))


def _has_torchrun_variables() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def store_outlives_ranks() -> bool:
    """Return whether torchrun's agent hosts the store, which then survives a restart."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def rank_zero_hosts_store() -> bool:
    """Return whether rank 0 must open the store as soon as a thread needs it, as under srun."""
    return not _has_torchrun_variables() and step.task_rank() is not None


def store_address() -> tuple[str, int]:
    """Return the host and port of the rendezvous store."""
    if rank_zero_hosts_store():
        return step.rendezvous_host(), step.rendezvous_port()
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket for the store that other ranks reach at `host`.

    Unless `host` is loopback, it binds every interface: on the node itself, the node's name may
    resolve to loopback.
    """
    loopback = host in ("127.0.0.1", "localhost")
    dual_stack = not loopback and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            ("127.0.0.1" if loopback else "", port),
            family=socket.AF_INET6 if dual_stack else socket.AF_INET,
            dualstack_ipv6=dual_stack,
            backlog=socket.SOMAXCONN,
        )
    except OSError as error:
        raise LaunchError(
            f"The ranks cannot meet on port {port} of {host}: {os.strerror(error.errno or 0)}. "
            "Submit again, or export MASTER_PORT."
        ) from None


@functools.cache
def key_prefix(connect: Connect) -> str:
    """Return a prefix for store keys that all ranks of this attempt share, and no earlier attempt.

    After a restart, torchrun's store still holds the old keys, and its restart count differs
    between nodes. So rank 0 makes a new prefix, and every other rank takes a numbered ticket and
    waits for rank 0 to write the prefix under that number.
    """
    rank = rank_from_environment()
    if rank_zero_hosts_store():
        return f"meshmoe/{step.attempt_id()}"
    if rank is None or not store_outlives_ranks():
        return "meshmoe"
    store = connect(*store_address(), MIN_RENDEZVOUS_TIMEOUT)
    if rank.index == 0:
        return _hand_out_prefix(store, rank.world_size)
    ticket = store.add("meshmoe/tickets", 1)
    prefix = store.get(f"meshmoe/ticket/{ticket}").decode()
    store.add(f"{prefix}/told", 1)
    return prefix


def _hand_out_prefix(store: Any, world_size: int) -> str:
    """Answer tickets with a new prefix until all other ranks have read it."""
    prefix, answered = f"meshmoe/{store.add('meshmoe/attempts', 1)}", 0
    deadline = time.monotonic() + MIN_RENDEZVOUS_TIMEOUT.total_seconds()
    # Adding 0 reads a counter without waiting for its key to exist.
    while (missing := world_size - 1 - store.add(f"{prefix}/told", 0)) > 0:
        if time.monotonic() > deadline:
            raise RuntimeError(f"{missing} of {world_size} ranks have not started in time.")
        taken = store.add("meshmoe/tickets", 0)
        for ticket in range(answered + 1, taken + 1):
            store.set(f"meshmoe/ticket/{ticket}", prefix)
        answered = taken
        time.sleep(0.05)
    return prefix
