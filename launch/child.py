"""A rank that `meshmoe.launch.local` has started, from its first moment to its last."""

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from meshmoe.launch import stop
from meshmoe.launch.rank import Expected, Failure, Rank, describe_failure

GRACE_SECONDS = 4.0  # for a rank that is told to leave to close its logs
# From the parent. The usual signals are taken: they ask for a checkpoint first.
LEAVE, SHOW_STACKS = signal.SIGQUIT, signal.SIGVTALRM


def main(
    target: Callable[[Rank], Any],
    rank: Rank,
    pipe: Connection,
    stacks: Connection,
    expected: Expected,
    environment: dict[str, str],
) -> NoReturn:
    """Sends (True, the result) or (False, a `Failure`) down the pipe."""
    os.environ.clear()
    os.environ.update(environment)  # the fork server's is older, and has our import settings
    for number in stop.SIGNALS:  # unless the target listens for them, they are the parent's affair
        signal.signal(number, lambda *_: None)
    signal.signal(LEAVE, _unwind)
    faulthandler.register(SHOW_STACKS, stacks.fileno())
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    first_word = threading.Lock()

    def report(succeeded: bool, value: Any) -> None:
        if first_word.acquire(blocking=False):
            pipe.send((succeeded, value))

    status = 128 + LEAVE
    try:
        try:
            outcome = True, target(replace(rank, abort=lambda failure: report(False, failure)))
        except Exception as error:
            message = describe_failure(error, rank, expected)
            outcome = False, Failure(message, lasting=isinstance(error, expected))
        sys.stdout.flush()
        status = 0
        report(*outcome)
        # Stay until the parent has every result: to leave would break the peers' connections.
        threading.Event().wait()
    finally:
        os._exit(status)


def _unwind(number: int, frame: object) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)
    raise SystemExit


def _leave_with_parent() -> None:
    parent = parent_process()
    assert parent is not None
    parent.join()
    signal.pthread_kill(threading.main_thread().ident or 0, LEAVE)
    stop.leave_within(GRACE_SECONDS, 1)
