"""Initialises and destroys the default process group.

The ranks rendezvous through a key-value store. Who hosts it depends on how they were started:

    one process                   nobody: an in-memory store is enough
    meshmoe's local launcher      the rank that was handed the listening socket
    torchrun                      its agent, whose store outlives a restart of the ranks
    srun                          rank 0
    another launcher              whoever torch's env:// rendezvous chooses
"""

import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from datetime import timedelta
from functools import cache, partial
from typing import TypeVar

import torch
import torch.distributed as dist

from meshmoe.launch import launcher
from meshmoe.launch.cpu import share_cores
from meshmoe.launch.launcher import MIN_RENDEZVOUS_TIMEOUT, key_prefix, store_address
from meshmoe.launch.network import gloo_interface
from meshmoe.launch.rank import Rank
from meshmoe.launch.watchdog import SECONDS_TO_REPORT, Watchdog
from meshmoe.trainer import compat

T = TypeVar("T")

# The timeout of collectives while a watchdog detects hangs, in seconds. It is effectively
# unlimited, because a healthy collective may have to wait for another rank's slow disk.
WATCHED_TIMEOUT = 7 * 86400.0

_store_server_lock = threading.Lock()


@contextlib.contextmanager
def init_distributed(
    rank: Rank, device_type: str, timeout_seconds: float, store: dist.Store | None = None
) -> Iterator[torch.device]:
    """Initialise the default process group, yield this rank's device, and then destroy the group.

    Without a `store`, the ranks rendezvous in the one that their launcher provides.
    """
    if (threads := share_cores(rank)) is not None:
        torch.set_num_threads(threads)
    device = _set_device(rank, device_type)
    timeout = max(timedelta(seconds=timeout_seconds + SECONDS_TO_REPORT), MIN_RENDEZVOUS_TIMEOUT)
    store = store or _rendezvous(rank, timeout)
    master = store_address() if rank.address is None and rank.world_size > 1 else None
    with gloo_interface(rank, store, master, nccl=device_type == "cuda"):
        dist.init_process_group(
            dist.get_default_backend_for_device(device),
            store=store,
            rank=rank.index,
            world_size=rank.world_size,
            timeout=timeout,
            device_id=None if device_type == "cpu" else device,
        )
        try:
            yield device
        except BaseException:
            # With several ranks, leave the group up until this error has been reported. Otherwise
            # the peers would fail with connection errors, which would bury the real one.
            if rank.world_size == 1:
                dist.destroy_process_group()
            raise
        assert dist.group.WORLD is not None
        compat.set_timeout(dist.group.WORLD, timeout)  # no watchdog runs from here on
        dist.barrier()  # rank 0 may host the store, so it must not exit first
        dist.destroy_process_group()


def make_watchdog(rank: Rank, seconds: float) -> Watchdog:
    """Return a watchdog that detects hangs, and lift the default group's timeout in its favour."""
    assert dist.group.WORLD is not None
    compat.set_timeout(dist.group.WORLD, timedelta(seconds=WATCHED_TIMEOUT))
    connect = partial(_connect_with_prefix, rank, timedelta(seconds=seconds))
    return Watchdog(rank, seconds, connect, compat.collective_counts)


def new_gloo_group(timeout_seconds: float, ranks: list[int] | None = None) -> dist.ProcessGroup:
    """Create a gloo group, for communication that must not queue behind the model's.

    This is a collective of all ranks, which are its members by default. Call it right after
    `init_distributed`, so that a misconfigured network fails before any work is done.
    """
    return dist.new_group(ranks, backend="gloo", timeout=timedelta(seconds=timeout_seconds))


def broadcast_object(value: T) -> T:
    """Return rank 0's `value` on every rank. This is a collective, and pickles the value."""
    objects = [value]
    dist.broadcast_object_list(objects, src=0)
    return objects[0]


def connect_store(host: str, port: int, timeout: timedelta) -> dist.Store:
    """Connect to the job's store. Under srun, rank 0 first starts the server if it is not up."""
    if launcher.rank_zero_hosts_store():
        rank = launcher.rank_from_environment()
        if rank is not None and rank.index == 0:
            with _store_server_lock:
                _serve_store_for_srun(host, port)
    return dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False)


def _set_device(rank: Rank, device_type: str) -> torch.device:
    """Choose this rank's device, and make it the current one."""
    if device_type == "cpu":
        return torch.device("cpu")
    # The warning does not apply: each of a pipeline rank's links has a separate group.
    os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "false")
    device_module = torch.get_device_module(device_type)
    # SLURM may make only some of a node's GPUs visible to a task.
    device = torch.device(device_type, rank.local_index % device_module.device_count())
    device_module.set_device(device)
    compat.use_expandable_segments()
    return device


def _rendezvous(rank: Rank, timeout: timedelta) -> dist.Store:
    """Return the store in which the ranks find each other. The module's docstring has the cases."""
    if rank.address is not None:
        if rank.listener is not None:
            return _serve_store(rank.address, rank.listener, timeout)
        return connect_store(*rank.address, timeout)
    if rank.world_size == 1:
        return dist.HashStore()
    if launcher.store_outlives_ranks() or launcher.rank_zero_hosts_store():
        return _connect_with_prefix(rank, timeout)
    store, _, _ = next(dist.rendezvous("env://", rank.index, rank.world_size, timeout=timeout))
    return store


def _connect_with_prefix(rank: Rank, timeout: timedelta) -> dist.Store:
    """Connect under a key prefix, which hides the keys that ranks wrote before a restart."""
    address = rank.address or store_address()
    return dist.PrefixStore(key_prefix(connect_store), connect_store(*address, timeout))


def _serve_store(
    address: tuple[str, int], listener: socket.socket, timeout: timedelta
) -> dist.Store:
    return dist.TCPStore(
        *address,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


@cache  # starts the server once, and keeps it alive for the life of the process
def _serve_store_for_srun(host: str, port: int) -> dist.Store:
    return _serve_store((host, port), launcher.listen(host, port), MIN_RENDEZVOUS_TIMEOUT)
