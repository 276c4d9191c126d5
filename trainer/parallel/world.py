"""Joins the process group of all ranks."""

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
from meshmoe.launch.launcher import LEAST_TIME_TO_MEET, key_prefix, store_address
from meshmoe.launch.local import share_cores
from meshmoe.launch.network import gloo_interface
from meshmoe.launch.rank import Rank
from meshmoe.launch.watchdog import SECONDS_TO_REPORT, Watchdog
from meshmoe.trainer import compat

T = TypeVar("T")

# Of collectives under a watchdog, in seconds. They may have to wait for a rank's slow disk.
WATCHED_TIMEOUT = 7 * 86400.0

_opening = threading.Lock()


def _host(address: tuple[str, int], listener: socket.socket, timeout: timedelta) -> dist.Store:
    return dist.TCPStore(
        *address,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


@cache
def _host_for_srun(host: str, port: int) -> dist.Store:
    return _host((host, port), launcher.listen(host, port), LEAST_TIME_TO_MEET)


def connect_store(host: str, port: int, timeout: timedelta) -> dist.Store:
    if launcher.hosted_by_first_rank() and (rank := launcher.rank_from_environment()):
        with _opening:
            if rank.index == 0:
                _host_for_srun(host, port)
    return dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False)


def _client(rank: Rank, timeout: timedelta) -> dist.Store:
    address = rank.address or store_address()
    return dist.PrefixStore(key_prefix(connect_store), connect_store(*address, timeout))


def _store(rank: Rank, timeout: timedelta) -> dist.Store:
    if rank.address is None and rank.world_size == 1:
        return dist.HashStore()
    if rank.address is None:
        if launcher.store_outlives_ranks() or launcher.hosted_by_first_rank():
            return _client(rank, timeout)
        store, _, _ = next(dist.rendezvous("env://", rank.index, rank.world_size, timeout=timeout))
        return store
    if rank.listener is None:
        return connect_store(*rank.address, timeout)
    return _host(rank.address, rank.listener, timeout)


@contextlib.contextmanager
def joined(
    rank: Rank, device_type: str, timeout_seconds: float, store: dist.Store | None = None
) -> Iterator[torch.device]:
    """Yields this rank's device. By default the ranks meet in the store that `rank` leads to."""
    if (threads := share_cores(rank)) is not None:
        torch.set_num_threads(threads)
    device = torch.device(device_type)
    if device_type != "cpu":
        # Each of a pipeline's links has a group to itself, so none is serialised.
        os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "false")
        shown = torch.get_device_module(device_type).device_count()  # SLURM may show only some
        device = torch.device(device_type, rank.local_index % shown)
        torch.get_device_module(device_type).set_device(device)
        compat.use_expandable_segments()
    timeout = max(timedelta(seconds=timeout_seconds + SECONDS_TO_REPORT), LEAST_TIME_TO_MEET)
    store, backend = store or _store(rank, timeout), dist.get_default_backend_for_device(device)
    host = store_address() if rank.address is None and rank.world_size > 1 else None
    with gloo_interface(rank, store, host, nccl=device_type == "cuda"):
        dist.init_process_group(
            backend,
            store=store,
            rank=rank.index,
            world_size=rank.world_size,
            timeout=timeout,
            device_id=None if device_type == "cpu" else device,
        )
        try:
            yield device
        except BaseException:
            # With peers, the group stays up until the error is reported: theirs would drown it out.
            if rank.world_size == 1:
                dist.destroy_process_group()
            raise
        assert dist.group.WORLD is not None
        compat.set_timeout(dist.group.WORLD, timeout)  # no watchdog runs from here on
        dist.barrier()  # rank 0 may host the store, and must not leave first
        dist.destroy_process_group()


def watchdog(rank: Rank, seconds: float) -> Watchdog:
    """Return the judge of what is a hang. The world's collectives leave that to it from now on."""
    assert dist.group.WORLD is not None
    compat.set_timeout(dist.group.WORLD, timedelta(seconds=WATCHED_TIMEOUT))
    connect = partial(_client, rank, timedelta(seconds=seconds))
    return Watchdog(rank, seconds, connect, compat.collectives_begun)


def host_group(timeout_seconds: float) -> dist.ProcessGroup:
    """All ranks again, on gloo: for traffic that is not in step with the model's, or its device.

    A collective. Call it straight after joining, so that a bad network fails before any work.
    """
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds))


def from_first_rank(value: T) -> T:
    box = [value]
    dist.broadcast_object_list(box, src=0)
    return box[0]
