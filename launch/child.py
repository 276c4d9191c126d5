"""The main function of a rank that `local.py` has started.

The rank runs its target, sends one outcome to the parent, and waits to be told to exit. If the
parent dies first, the rank exits by itself.
"""

import contextlib
import ctypes
import faulthandler
import logging
import logging.handlers
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from meshmoe import _logging
from meshmoe.launch import stop
from meshmoe.launch.rank import ExpectedErrors, Failure, Rank, describe_failure

GRACE_SECONDS = 4.0  # for a rank that is told to exit to close its logs
# What the parent sends. The usual signals are taken: they ask for a checkpoint first.
EXIT, DUMP_STACKS = signal.SIGQUIT, signal.SIGVTALRM
_tgkill = getattr(ctypes.CDLL(None), "tgkill", None)  # Linux, from glibc 2.30


class Pipes(NamedTuple):
    """One end of each pipe from a rank to its parent."""

    outcome: Connection  # one message: (True, the result) or (False, a `Failure`)
    records: Connection  # log records, if the parent handles them
    stacks: Connection  # faulthandler's text, after `DUMP_STACKS`


class _ForwardingHandler(logging.handlers.QueueHandler):
    """Sends log records to the parent. The base class makes them safe to pickle."""

    def __init__(self, pipe: Connection) -> None:
        logging.Handler.__init__(self)
        self._pipe = pipe

    def enqueue(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # the parent has died, and this rank is about to exit
            self._pipe.send(record)


def main(
    target: Callable[[Rank], Any],
    rank: Rank,
    pipes: Pipes,
    expected: ExpectedErrors,
    environment: dict[str, str],
    forwarded_level: int | None,
) -> NoReturn:
    """Run `target` on this rank, and report its result or its failure to the parent.

    With a `forwarded_level`, log records of that level and above go to the parent. Without one,
    the rank prints them itself.
    """
    os.environ.clear()
    os.environ.update(environment)  # the fork server's environment is an older one
    signal.signal(EXIT, _unwind)
    faulthandler.register(DUMP_STACKS, pipes.stacks.fileno(), all_threads=_tgkill is None)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    stop.defer_until_listening()  # the parent acts on stop signals, unless the target listens
    if forwarded_level is not None:
        _logging.send_only_to(_ForwardingHandler(pipes.records), forwarded_level)
    reported = threading.Lock()

    def report(succeeded: bool, value: Any) -> None:
        if reported.acquire(blocking=False):  # the watchdog's thread may have reported first
            pipes.outcome.send((succeeded, value))

    status = 128 + EXIT
    try:
        try:
            outcome = True, target(replace(rank, abort=lambda failure: report(False, failure)))
        except Exception as error:
            message = describe_failure(error, rank, expected)
            outcome = False, Failure(message, permanent=isinstance(error, expected))
        sys.stdout.flush()
        status = 0
        report(*outcome)
        # Stay until the parent has every result: an exit would break the peers' connections.
        threading.Event().wait()
    finally:
        os._exit(status)


def signal_main_thread(pid: int, number: int) -> None:
    """Send a signal to a rank's main thread, or to the process if the system cannot.

    If another thread handled `DUMP_STACKS`, it would read frames that are still changing.
    """
    if _tgkill is None:
        os.kill(pid, number)
    else:
        _tgkill(pid, pid, number)


def _unwind(number: int, frame: object) -> NoReturn:
    """Exit through an exception, so that the target's `finally` blocks run."""
    signal.signal(number, signal.SIG_IGN)
    raise SystemExit


def _exit_with_parent() -> None:
    parent = parent_process()
    assert parent is not None
    parent.join()
    signal.pthread_kill(threading.main_thread().ident or 0, EXIT)
    stop.exit_within(GRACE_SECONDS, 1)
