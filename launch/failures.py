"""Lets the ranks of all nodes show one error between them, and leave when any has failed."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

from meshmoe.launch.launcher import (
    Connect,
    hosted_by_first_rank,
    key_prefix,
    store_address,
    store_outlives_ranks,
)
from meshmoe.launch.rank import LaunchError, Rank

_POLL_SECONDS = 2.0
_SECONDS_TO_REACH, _SECONDS_FOR_RANK_0_TO_START, _SECONDS_TO_TELL_ALL = 5, 60, 10.0


class FailureBoard:
    """It lives in the launcher's store or rank 0's, which is there before the ranks have met."""

    def __init__(self, rank: Rank, connect: Connect) -> None:
        self._rank, self._connect = rank, connect
        self._reached = False

    def _key(self, name: str) -> str:
        return f"{key_prefix(self._connect)}/failure/{name}"

    def _store(self) -> Any:
        early = hosted_by_first_rank() and not self._reached
        seconds = _SECONDS_FOR_RANK_0_TO_START if early else _SECONDS_TO_REACH
        store = self._connect(*store_address(), timedelta(seconds=seconds))
        self._reached = True
        return store

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A launcher may stop only one node's ranks, and NCCL would keep the others waiting."""
        shown, over = self._key("shown"), threading.Event()

        def leave_on_failure() -> None:
            with contextlib.suppress(RuntimeError, LaunchError):  # no store, and so no run
                store = self._store()
                while not over.wait(_POLL_SECONDS):
                    if store.check([shown]):
                        self._leave(store)

        threading.Thread(target=leave_on_failure, daemon=True).start()
        yield
        over.set()  # only after a success, with which the store may go

    def fail(self, message: str) -> NoReturn:
        """Show `message` unless another rank has shown its own, and leave."""
        store, first = None, True
        with contextlib.suppress(RuntimeError, LaunchError):
            key, store = self._key("count"), self._store()
            first = store.add(key, 1) == 1
        if first:
            print(message, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        with contextlib.suppress(RuntimeError):
            if store is not None and first:
                store.set(self._key("shown"), "1")
            elif store is not None:  # or the launcher might end that rank before it has spoken
                store.wait([self._key("shown")])
        self._leave(store)

    def _leave(self, store: Any) -> NoReturn:
        """A rank that found the store gone would show an error of its own, so its host is last."""
        with contextlib.suppress(RuntimeError):
            if store is not None and (hosted_by_first_rank() or store_outlives_ranks()):
                # torchrun's store goes when any rank of its node does, so there all wait.
                waits = self._rank.index == 0 or not hosted_by_first_rank()
                store.set(self._key(f"left/{self._rank.index}"), "1")
                everyone = [self._key(f"left/{index}") for index in range(self._rank.world_size)]
                deadline = time.monotonic() + _SECONDS_TO_TELL_ALL * waits
                while time.monotonic() < deadline and not store.check(everyone):
                    time.sleep(0.1)
        os._exit(1)  # a clean exit could wait for ever on a collective
