"""Starts ranks on this machine, and sees to it that none outlives the run."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn, TypeVar

from launch.rank import Expected, Rank, RankFailure, describe_failure

T = TypeVar("T")

_GRACE_SECONDS = 4.0  # for a rank that is asked to stop to close its logs
# A fork server imports torch once for all ranks. macOS's system libraries do not survive a fork.
_FORK_SERVER = sys.platform == "linux"
_KILLED_HINT = (
    " The machine may have run out of memory: try a smaller train.micro_batch_size, "
    "recompute_plan=full, or fewer ranks."
)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def share_cores(rank: Rank) -> int | None:
    """Settle this rank among those of its machine, and return its threads (None: the default)."""
    cores = usable_cores()
    if rank.local_size > cores and hasattr(os, "SCHED_BATCH"):
        # gloo's network thread spins on a lock that the thread it has just pre-empted holds.
        # Batch scheduling turns that pre-emption off, and a small collective is 4 times as fast.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if rank.local_size == 1 or "OMP_NUM_THREADS" in os.environ:
        return None
    return max(1, cores // rank.local_size)


def warm_up(modules: Sequence[str]) -> None:
    """Start importing `modules` for the ranks, in the background."""
    if not _FORK_SERVER:
        return
    multiprocessing.set_forkserver_preload(list(modules))
    # The server ignores our sys.path, and would put the working folder (and its models/) first.
    path = os.pathsep.join(entry for entry in sys.path if entry)
    with _environment(PYTHONSAFEPATH="1", PYTHONPATH=path), _deaf_to_interrupts():
        multiprocessing.forkserver.ensure_running()


@atexit.register
def _stop_fork_server() -> None:
    """It would leave by itself, but only after its imports: seconds after a quick refusal."""
    pid = getattr(multiprocessing.forkserver._forkserver, "_forkserver_pid", None)
    if pid is not None:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def run_local(
    target: Callable[[Rank], T], world_size: int, expected: Expected = (), *, fork: bool = True
) -> list[T]:
    """Run `target` on each rank and return the results, or raise the first failure.

    Ranks that will use a GPU must not `fork`: if any import so much as counted the GPUs, a forked
    child can no longer open one.
    """
    fork = fork and _FORK_SERVER
    context: Any = multiprocessing.get_context("forkserver" if fork else "spawn")
    ranks: dict[Connection, BaseProcess] = {}
    try:
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            address = listener.getsockname()
            for index in range(world_size):
                held = listener if index == 0 else None
                rank = Rank(index, world_size, index, world_size, address, held)
                ours, theirs = context.Pipe(duplex=False)
                args = (target, rank, theirs, expected, dict(os.environ))
                process = context.Process(target=_rank_main, args=args, name=f"rank {index}")
                # A spawned rank spends seconds on imports before it can set its own signals.
                with contextlib.nullcontext() if fork else _deaf_to_interrupts():
                    process.start()
                ranks[ours] = process
                theirs.close()
        return _gather_results(ranks)
    finally:
        with _deaf_to_interrupts():
            _stop(list(ranks.values()))


def _gather_results(ranks: dict[Connection, BaseProcess]) -> list[Any]:
    results: dict[Connection, Any] = {}
    while running := {pipe: ranks[pipe] for pipe in ranks if pipe not in results}:
        wait([*running, *(process.sentinel for process in running.values())])
        for pipe, process in running.items():
            # In this order: a rank that is already dead has sent all that it ever will.
            if process.is_alive() and not pipe.poll():
                continue
            succeeded, value = _last_word(pipe, process)
            if not succeeded:
                raise RankFailure(_sudden_death(list(running.values())) or value)
            results[pipe] = value
    return [results[pipe] for pipe in ranks]


def _last_word(pipe: Connection, process: BaseProcess) -> tuple[bool, Any]:
    with contextlib.suppress(EOFError):
        if pipe.poll():
            return pipe.recv()
    return False, f"{process.name} left before the run was over."


def _sudden_death(processes: list[BaseProcess]) -> str | None:
    """A rank that dies breaks its peers' connections; their errors are not the cause."""
    wait([process.sentinel for process in processes], timeout=0.5)
    for process in processes:
        if not (code := process.exitcode):
            continue
        if code > 0:
            return f"{process.name} exited with status {code}."
        hint = _KILLED_HINT if -code == signal.SIGKILL else ""
        return f"{process.name} was killed by {signal.Signals(-code).name}.{hint}"
    return None


def _stop(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        process.join(max(0.0, deadline - time.monotonic()))
    for process in processes:
        process.kill()
        process.join()


def _rank_main(
    target: Callable[[Rank], Any],
    rank: Rank,
    pipe: Connection,
    expected: Expected,
    environment: dict[str, str],
) -> NoReturn:
    os.environ.clear()
    os.environ.update(environment)  # the fork server's is older, and has our import settings
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent, which stops us
    signal.signal(signal.SIGTERM, _unwind)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    status = 128 + signal.SIGTERM
    try:
        try:
            outcome = True, target(rank)
        except Exception as error:
            outcome = False, describe_failure(error, rank, expected)
        sys.stdout.flush()
        status = 0
        pipe.send(outcome)
        # Stay until the parent has every result: to leave would break the peers' connections.
        threading.Event().wait()
    finally:
        os._exit(status)


def _unwind(number: int, frame: object) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)
    raise SystemExit


def _leave_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _deaf_to_interrupts() -> Iterator[None]:
    """Ignore Ctrl-C in here. A process that is started in here inherits that."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
