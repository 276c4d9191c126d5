"""Ends a rank when torchrun ends, but lets a save that torchrun has asked for finish first.

When torchrun is signalled it passes the signal on, and after `--shutdown-timeout` it kills its
children's process groups. A large model's step and save take longer than that. So torchrun's child
forks: the real rank runs in a new session, out of reach of that kill, and the child stays behind
as a proxy that forwards signals to the rank and returns its exit status.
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
_ORPHAN_TIMEOUT_SECONDS = 15.0


@functools.cache
def _agent() -> psutil.Process:
    """Return torchrun's process. The first call must come before the fork."""
    return psutil.Process(os.getppid())


def fork_rank_from_proxy() -> None:
    """Under torchrun, fork and return in the new rank, while this process becomes its proxy.

    Call it before any thread or GPU is in use. Without torchrun it does nothing.
    """
    if not under_torchrun():
        return
    _agent()
    with stop.signals_blocked():
        rank_pid = os.fork()
        if rank_pid == 0:
            os.setsid()
            exit_with_torchrun()
            return
        for number in (*stop.SIGNALS, signal.SIGQUIT):
            signal.signal(number, lambda number, _: os.killpg(rank_pid, number))
    _run_proxy(rank_pid)


def _run_proxy(rank_pid: int) -> NoReturn:
    """Exit with the rank's status when it ends, or at once if torchrun ends."""
    _when_orphaned(lambda: os._exit(1))
    status = os.waitstatus_to_exitcode(os.waitpid(rank_pid, 0)[1])
    os._exit(status if status >= 0 else 128 - status)


@functools.cache
def exit_with_torchrun() -> None:
    """Have this rank exit when its parent does, or it would keep its GPU and the run's lock."""
    if under_torchrun():
        _when_orphaned(functools.partial(_exit_unless_saving, _agent()))


def _exit_unless_saving(agent: psutil.Process) -> None:
    """End an orphaned rank, unless it is on its way to a save that a signal has asked for.

    If torchrun has exited, the rank may go on for as long as it makes progress, and once the ranks
    have agreed to stop, the watchdog takes over. But torchrun also signals the ranks when one has
    died. It then stays to restart them, or they wait for the dead rank and never agree. In both
    cases the timeout ends this rank.
    """
    request, orphaned_at = stop.current(), time.monotonic()
    last_activity, last_active_at = activity(), orphaned_at
    while request.number:
        now, agent_is_running = time.monotonic(), _is_running(agent)
        if request.agreed and not agent_is_running:
            return
        if (seen := activity()) != last_activity:
            last_activity, last_active_at = seen, now
        since = orphaned_at if agent_is_running else last_active_at
        if now - since > _ORPHAN_TIMEOUT_SECONDS:
            break
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _when_orphaned(callback: Callable[[], None]) -> None:
    """Call `callback` in a background thread once this process's parent has died."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        callback()

    threading.Thread(target=watch, daemon=True).start()
