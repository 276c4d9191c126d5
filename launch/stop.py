"""Turns signals into a request to finish the step, save a checkpoint and exit.

Inside `listening`, a stop signal only sets a flag. The training loop reads it once a step, and the
ranks vote, so that all of them stop after the same step whichever one was signalled.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, a run survives a hang-up
    SIGNALS.append(signal.SIGHUP)

_UNWIND_SECONDS = 1.0  # after a second Ctrl-C, for the progress bar to restore the cursor
_CTRL_C_HINT = b"\nSaving after this step. Ctrl-C again leaves at once.\n"


@dataclass
class StopRequest:
    """Whether this process has been asked to stop."""

    number: int = 0  # the first signal received, or 0
    agreed: bool = False  # all ranks have voted to stop, and are saving


_requests: list[StopRequest] = []  # one for each nested `listening`
_deferred: set[int] = set()  # signals that the next `listening` acts on


def is_listening() -> bool:
    """Return whether a stop signal would now lead to a checkpoint, and not to an exit at once."""
    return bool(_requests)


def current() -> StopRequest:
    """Return the request of the enclosing `listening`, or an empty one outside any."""
    return _requests[-1] if _requests else StopRequest()


@contextlib.contextmanager
def listening(
    *, show_hint: bool, relay: Callable[[int], None] | None = None
) -> Iterator[StopRequest]:
    """Record the stop signals in the yielded request instead of dying of them.

    A second Ctrl-C raises `KeyboardInterrupt`, and with `show_hint` the first one says so. `relay`
    is called with each signal's number. Nested calls share one request, so a signal that arrives
    during start-up is not lost. Off the main thread, where Python allows no signal handlers, the
    signals are left as they are.
    """
    request, interrupted = current(), False
    if threading.current_thread() is not threading.main_thread():
        yield request
        return

    def record(number: int, frame: object) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and interrupted:
            exit_within(_UNWIND_SECONDS, 128 + number)
            raise KeyboardInterrupt
        request.number = request.number or number
        if number == signal.SIGHUP:
            discard_closed_output()
        if number == signal.SIGINT:
            interrupted = True
            if show_hint:
                # Neither logging nor print is safe here: the interrupted code may be inside them.
                with contextlib.suppress(OSError):
                    os.write(2, _CTRL_C_HINT)
        if relay is not None:
            relay(number)

    handlers = {number: signal.signal(number, record) for number in SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    _requests.append(request)
    try:
        if request.number and relay is not None:
            relay(request.number)
        while _deferred:
            record(_deferred.pop(), None)
        yield request
    finally:
        _requests.pop()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def defer_until_listening() -> None:
    """Hold the stop signals back for the next `listening`, without blocking them.

    A subprocess would inherit a blocked SIGTERM, and `multiprocessing.Pool` hang in ending it.
    """
    for number in SIGNALS:
        signal.signal(number, lambda number, _: _deferred.add(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Defer the stop signals until the block ends.

    A process that is started in the block inherits the mask.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def discard_closed_output() -> None:
    """Point stdout and stderr at /dev/null if their terminal has closed, as writes would fail."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def exit_within(seconds: float, status: int) -> None:
    """End this process with `status` if it is still running after `seconds`."""
    timer = threading.Timer(seconds, os._exit, [status])
    timer.daemon = True
    timer.start()
