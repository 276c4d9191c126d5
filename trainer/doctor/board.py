"""The ranks' store, as a board on which the doctor posts orders and results."""

import json
import os
import time
from collections.abc import Collection
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from meshmoe.launch import launcher
from meshmoe.launch.rank import Rank
from meshmoe.launch.slurm import step
from meshmoe.trainer.parallel.world import connect_store

_POLL_SECONDS = 0.05


class Place(NamedTuple):
    address: tuple[str, int]
    prefix: str


class Board:
    """One client of the store. Each thread needs its own."""

    def __init__(self, place: Place, seconds: float) -> None:
        self.place = place
        client = connect_store(*place.address, timedelta(seconds=seconds))
        self._store = dist.PrefixStore(place.prefix, client)

    def post(self, topic: str, rank: int, value: Any) -> None:
        self._store.set(f"{topic}/{rank}", json.dumps(value))

    def gather(self, topic: str, ranks: Collection[int], seconds: float) -> dict[int, Any]:
        """Return what these ranks post in time."""
        deadline, found = time.monotonic() + seconds, dict[int, Any]()
        while True:
            for rank in ranks:
                if rank not in found and self._store.check([key := f"{topic}/{rank}"]):
                    found[rank] = json.loads(self._store.get(key))
            if len(found) == len(ranks) or time.monotonic() > deadline:
                return dict(sorted(found.items()))
            time.sleep(_POLL_SECONDS)

    def order(self, topic: str, seconds: float) -> Any:
        """Return what rank 0 posts in time, or None."""
        return self.gather(topic, [0], seconds).get(0)


def _host(host: str, port: int) -> dist.TCPStore:
    listener = launcher.listen(host, port)
    address = host, listener.getsockname()[1]
    return dist.TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def open_place(launched: Rank | None) -> tuple[Place, dist.Store | None]:
    """Return where the ranks meet, and the store if this process must keep it alive.

    Unlike a run's, this prefix waits for no other rank: any of them may be absent.
    """
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", step.identity())
    prefix = f"meshmoe/doctor/{attempt}"
    if launched is None:
        store = _host("127.0.0.1", 0)
        return Place(("127.0.0.1", store.port), prefix), store
    address = launcher.store_address()
    has_a_host = launcher.store_outlives_ranks() or launcher.hosted_by_first_rank()
    return Place(address, prefix), None if has_a_host or launched.index else _host(*address)
