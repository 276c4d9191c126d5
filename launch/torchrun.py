"""Running as one of torchrun's ranks."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

from launch.rank import Rank

# Takes a host, a port and a timeout, and returns a client of the store that is there.
Connect = Callable[[str, int, timedelta], Any]

# Ranks may start minutes apart, even where a collective should take seconds.
LEAST_TIME_TO_MEET = timedelta(minutes=5)
_POLL_SECONDS = 2.0


def rank_from_environment() -> Rank | None:
    """This process's place, if torchrun or a launcher with its variables started it."""
    env = os.environ
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys():
        return None
    index, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
    local_index = int(env.get("LOCAL_RANK", index))
    return Rank(index, world_size, local_index, int(env.get("LOCAL_WORLD_SIZE", world_size)))


def store_address() -> tuple[str, int]:
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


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


def leave_with_torchrun() -> None:
    """Its ranks are sessions of their own, which would go on without it and keep the run's lock."""
    agent = os.getppid()

    def watch() -> None:
        while os.getppid() == agent:
            time.sleep(_POLL_SECONDS / 2)
        os._exit(1)

    if under_torchrun():
        threading.Thread(target=watch, daemon=True).start()


class FailureBoard:
    """Lets the ranks of all nodes show one error between them, and leave when any has failed.

    It lives in the launcher's store, which is there before the ranks have met.
    """

    def __init__(self, connect: Connect) -> None:
        self._connect = connect

    @property
    def _key(self) -> str:
        return f"{key_prefix(self._connect)}/failure"

    def _store(self) -> Any:
        return self._connect(*store_address(), timedelta(seconds=5))

    def watch(self) -> None:
        """torchrun stops only its own node's ranks, and NCCL would keep the others waiting."""
        shown = f"{self._key}/shown"

        def leave_on_failure() -> None:
            with contextlib.suppress(RuntimeError):  # the store has gone, and the run with it
                store = self._store()
                while not store.check([shown]):
                    time.sleep(_POLL_SECONDS)
                os._exit(1)

        threading.Thread(target=leave_on_failure, daemon=True).start()

    def fail(self, message: str) -> NoReturn:
        """Show `message` unless another rank has shown its own, and leave."""
        store, first = None, True
        with contextlib.suppress(RuntimeError):
            key, store = self._key, self._store()
            first = store.add(key, 1) == 1
        if first:
            print(message, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        with contextlib.suppress(RuntimeError):
            if store is not None and first:
                store.set(f"{self._key}/shown", "1")
            elif store is not None:  # or torchrun might end that rank before it has spoken
                store.wait([f"{self._key}/shown"])
        os._exit(1)  # a clean exit could wait for ever on a collective
