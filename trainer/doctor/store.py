"""The TCP store through which the doctor's coordinator and agents exchange JSON messages."""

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


class StoreLocation(NamedTuple):
    """Where the store listens, and the prefix of this attempt's keys."""

    address: tuple[str, int]
    prefix: str


class StoreClient:
    """One client of the store. Each thread needs its own."""

    def __init__(self, location: StoreLocation, seconds: float) -> None:
        self.location = location
        client = connect_store(*location.address, timedelta(seconds=seconds))
        self._store = dist.PrefixStore(location.prefix, client)

    def post(self, topic: str, rank: int, value: Any) -> None:
        """Publish a rank's message on a topic."""
        self._store.set(f"{topic}/{rank}", json.dumps(value))

    def gather(self, topic: str, ranks: Collection[int], seconds: float) -> dict[int, Any]:
        """Return these ranks' messages on a topic, without those that are not posted in time."""
        deadline, found = time.monotonic() + seconds, dict[int, Any]()
        while True:
            for rank in ranks:
                if rank not in found and self._store.check([key := f"{topic}/{rank}"]):
                    found[rank] = json.loads(self._store.get(key))
            if len(found) == len(ranks) or time.monotonic() > deadline:
                return dict(sorted(found.items()))
            time.sleep(_POLL_SECONDS)

    def receive(self, topic: str, seconds: float) -> Any:
        """Return rank 0's message on a topic, or None if it is not posted in time."""
        return self.gather(topic, [0], seconds).get(0)


def _start_server(host: str, port: int) -> dist.TCPStore:
    listener = launcher.listen(host, port)
    address = host, listener.getsockname()[1]
    return dist.TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def open_store(launched: Rank | None) -> tuple[StoreLocation, dist.Store | None]:
    """Return the store's location, and the server if this process must keep it alive.

    Unlike a training run's rendezvous, this waits for no other rank: any of them may be absent.
    """
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", step.attempt_id())
    prefix = f"meshmoe/doctor/{attempt}"
    if launched is None:
        store = _start_server("127.0.0.1", 0)
        return StoreLocation(("127.0.0.1", store.port), prefix), store
    address = launcher.store_address()
    has_server = launcher.store_outlives_ranks() or launcher.rank_zero_hosts_store()
    if has_server or launched.index != 0:
        return StoreLocation(address, prefix), None
    return StoreLocation(address, prefix), _start_server(*address)
