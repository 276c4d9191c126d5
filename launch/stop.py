"""The signals that ask a run to save and leave."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, a run goes on
    SIGNALS.append(signal.SIGHUP)

_SECONDS_TO_UNWIND = 1.0  # after a second Ctrl-C, to give the terminal its cursor back
_HINT = b"\nSaving after this step. Ctrl-C again leaves at once.\n"


@dataclass
class StopRequest:
    number: int = 0  # of the first signal
    agreed: bool = False  # all ranks have voted to stop, and are saving


_requests: list[StopRequest] = []


def current() -> StopRequest:
    """Return what the innermost `listening` has heard."""
    return next(reversed(_requests), StopRequest())


@contextlib.contextmanager
def listening(*, speak: bool, relay: Callable[[int], None] | None = None) -> Iterator[StopRequest]:
    """In here the signals are only noted. A second Ctrl-C raises `KeyboardInterrupt`.

    Inside another of these, it has heard what that one has.
    """
    request, interrupted = _requests[-1] if _requests else StopRequest(), False
    if threading.current_thread() is not threading.main_thread():
        yield request
        return

    def note(number: int, frame: object) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and interrupted:
            leave_within(_SECONDS_TO_UNWIND, 128 + number)
            raise KeyboardInterrupt
        request.number = request.number or number
        if number == signal.SIGHUP:
            drop_dead_output()
        if number == signal.SIGINT:
            interrupted = True
            if speak:
                with contextlib.suppress(OSError):
                    os.write(2, _HINT)  # print could find its own lock taken
        if relay is not None:
            relay(number)

    handlers = {number: signal.signal(number, note) for number in SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    _requests.append(request)
    try:
        if request.number and relay is not None:
            relay(request.number)
        yield request
    finally:
        _requests.pop()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def drop_dead_output() -> None:
    """Send what would go to a closed terminal nowhere, as printing to one raises an error."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """The signals wait until this ends. In a process that it starts, until that one listens."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def leave_within(seconds: float, status: int) -> None:
    timer = threading.Timer(seconds, os._exit, [status])
    timer.daemon = True
    timer.start()
