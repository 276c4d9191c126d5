"""Running as one of torchrun's ranks."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

from launch.rank import Rank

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


def key_prefix() -> str:
    """torchrun's store outlives the ranks that it restarts."""
    return f"meshmoe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


class FailureBoard:
    """Lets the ranks of all nodes show one error between them, and leave when any has failed.

    It lives in the launcher's store, which is there before the ranks have met. `connect` takes a
    host, a port and a timeout, and returns a client of that store.
    """

    def __init__(self, connect: Callable[[str, int, timedelta], Any]) -> None:
        self._connect = connect
        self._key = f"{key_prefix()}/failure"

    def _store(self) -> Any:
        return self._connect(*store_address(), timedelta(seconds=5))

    def watch(self) -> None:
        """torchrun stops only its own node's ranks, and NCCL would keep the others waiting."""

        def leave_on_failure() -> None:
            with contextlib.suppress(RuntimeError):  # the store has gone, and the run with it
                store = self._store()
                while not store.check([f"{self._key}/shown"]):
                    time.sleep(_POLL_SECONDS)
                os._exit(1)

        threading.Thread(target=leave_on_failure, daemon=True).start()

    def fail(self, message: str) -> NoReturn:
        """Show `message` unless another rank has shown its own, and leave."""
        store, first = None, True
        with contextlib.suppress(RuntimeError):
            store = self._store()
            first = store.add(self._key, 1) == 1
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
