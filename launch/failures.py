"""Under torchrun or srun, shows one error for all ranks, and ends them all when any has failed.

There is no common parent to do this. A launcher may stop only the ranks of the node that failed,
and NCCL would keep the others waiting. So the ranks coordinate through the rendezvous store, which
exists before the process group does.
"""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

from meshmoe.launch.launcher import (
    Connect,
    key_prefix,
    rank_zero_hosts_store,
    store_address,
    store_outlives_ranks,
)
from meshmoe.launch.rank import LaunchError, Rank

logger = logging.getLogger(__name__)

_POLL_SECONDS = 2.0
_CONNECT_SECONDS = 5
_FIRST_CONNECT_SECONDS = 60  # where rank 0 hosts the store, and may still be starting
_LINGER_SECONDS = 10.0  # for the store's host to wait until the other ranks have exited


class FailureBoard:
    """The keys in the store through which a launcher's ranks learn that one of them has failed."""

    def __init__(self, rank: Rank, connect: Connect) -> None:
        self._rank, self._connect = rank, connect
        self._has_connected = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Poll the store in the background, and exit once another rank has shown an error."""
        shown, finished = self._key("shown"), threading.Event()

        def exit_on_failure() -> None:
            with contextlib.suppress(RuntimeError, LaunchError):  # without a store there is no run
                store = self._store()
                while not finished.wait(_POLL_SECONDS):
                    if store.check([shown]):
                        self._exit(store)

        threading.Thread(target=exit_on_failure, daemon=True).start()
        yield
        finished.set()  # only after a success, when the store may go away

    def fail(self, message: str) -> NoReturn:
        """Log `message` as an error, unless another rank has failed first, and exit."""
        store, first = None, True
        with contextlib.suppress(RuntimeError, LaunchError):
            key, store = self._key("count"), self._store()
            first = store.add(key, 1) == 1
        if first:
            logger.error(message)
        sys.stdout.flush()
        sys.stderr.flush()
        with contextlib.suppress(RuntimeError):
            if store is not None and first:
                store.set(self._key("shown"), "1")
            elif store is not None:
                # If this rank exited now, the launcher might kill the first before it has logged.
                store.wait([self._key("shown")])
        self._exit(store)

    def _exit(self, store: Any) -> NoReturn:
        """Exit, with the store's host last: a rank that lost the store would show an error too."""
        with contextlib.suppress(RuntimeError):
            if store is not None and (rank_zero_hosts_store() or store_outlives_ranks()):
                store.set(self._key(f"left/{self._rank.index}"), "1")
                # torchrun's store goes when any rank of its node does, so there every rank waits.
                if self._rank.index == 0 or not rank_zero_hosts_store():
                    self._wait_for_all_to_exit(store)
        os._exit(1)  # a clean exit could wait for ever on a collective

    def _wait_for_all_to_exit(self, store: Any) -> None:
        keys = [self._key(f"left/{index}") for index in range(self._rank.world_size)]
        deadline = time.monotonic() + _LINGER_SECONDS
        while time.monotonic() < deadline and not store.check(keys):
            time.sleep(0.1)

    def _key(self, name: str) -> str:
        return f"{key_prefix(self._connect)}/failure/{name}"

    def _store(self) -> Any:
        may_be_starting = rank_zero_hosts_store() and not self._has_connected
        seconds = _FIRST_CONNECT_SECONDS if may_be_starting else _CONNECT_SECONDS
        store = self._connect(*store_address(), timedelta(seconds=seconds))
        self._has_connected = True
        return store
