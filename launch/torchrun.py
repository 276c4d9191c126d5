"""Ties a rank's life to torchrun's, except that a save which torchrun has asked for may finish.

When torchrun is signalled it passes the signal on, and after `--shutdown-timeout` it kills its
children's process groups. A large model's step and save take longer than that. So torchrun's child
only stands in for the rank, which is a session of its own.
"""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import psutil

from meshmoe.launch import stop
from meshmoe.launch.launcher import under_torchrun
from meshmoe.launch.watchdog import activity

_POLL_SECONDS = 0.2
_SECONDS_OF_PATIENCE = 15.0


@functools.cache
def _agent() -> psutil.Process:
    return psutil.Process(os.getppid())


def fork_the_rank() -> None:
    """Return in a new process, if under torchrun. Call it before any thread or GPU is in use."""
    if not under_torchrun():
        return
    _agent()
    with stop.held_back():
        if (rank := os.fork()) == 0:
            os.setsid()
            leave_with_torchrun()
            return
        for number in (*stop.SIGNALS, signal.SIGQUIT):
            signal.signal(number, lambda number, _: os.killpg(rank, number))
    _stand_in_for(rank)


def _stand_in_for(rank: int) -> NoReturn:
    """End as the rank ends, or when torchrun does."""
    _when_orphaned(lambda: os._exit(1))
    status = os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1])
    os._exit(status if status >= 0 else 128 - status)


@functools.cache
def leave_with_torchrun() -> None:
    """Without this a rank would go on alone, and keep its GPU and the run's lock."""
    if under_torchrun():
        _when_orphaned(functools.partial(_leave_unless_saving, _agent()))


def _leave_unless_saving(agent: psutil.Process) -> None:
    """Go on only after a signal, once torchrun has left, and until the rank stands still.

    torchrun also signals the ranks when one has died. Then it stays to restart them, or they wait
    for the dead one and never agree to stop. From that agreement on, the watchdog ends a hang.
    """
    request, orphaned = stop.current(), time.monotonic()
    latest, moved = activity(), orphaned
    while request.number:
        now, torchrun_stays = time.monotonic(), _is_running(agent)
        if request.agreed and not torchrun_stays:
            return
        if (seen := activity()) != latest:
            latest, moved = seen, now
        if now - (orphaned if torchrun_stays else moved) > _SECONDS_OF_PATIENCE:
            break
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _when_orphaned(then: Callable[[], None]) -> None:
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        then()

    threading.Thread(target=watch, daemon=True).start()
