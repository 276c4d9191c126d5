"""Starts ranks on this machine, and sees to it that none outlives the run."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

from meshmoe.launch import child, stop
from meshmoe.launch.rank import Expected, Failure, Rank, RankFailure
from meshmoe.launch.slurm.step import task_cores

T = TypeVar("T")

_HURRIED_SECONDS = 0.5
_MOST_FRAMES = 14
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
    if "OMP_NUM_THREADS" in os.environ:
        return None
    if own := task_cores():  # srun may have bound the task to them, and then there is no sharing
        return min(own, cores)
    return None if rank.local_size == 1 else max(1, cores // rank.local_size)


def warm_up(modules: Sequence[str]) -> None:
    """Start importing `modules` for the ranks, in the background."""
    if not _FORK_SERVER:
        return
    multiprocessing.set_forkserver_preload(list(modules))
    # The server ignores our sys.path, and would put the working folder (and its models/) first.
    path = os.pathsep.join(entry for entry in sys.path if entry)
    with _environment(PYTHONSAFEPATH="1", PYTHONPATH=path), _starting_a_process():
        multiprocessing.forkserver.ensure_running()


@atexit.register
def _stop_fork_server() -> None:
    """It would leave by itself, but only after its imports: seconds after a quick refusal."""
    pid = getattr(multiprocessing.forkserver._forkserver, "_forkserver_pid", None)
    if pid is not None:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


class _Child(NamedTuple):
    process: BaseProcess
    pipe: Connection
    stacks: Connection

    def send(self, number: int) -> None:
        if self.process.pid is not None and self.process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)


class LocalRanks:
    def __init__(self, world_size: int, expected: Expected = (), *, fork: bool = True) -> None:
        """Ranks that will use a GPU must not `fork`.

        If any import so much as counted the GPUs, a forked child can no longer open one.
        """
        self._world_size, self._expected, self._fork = world_size, expected, fork and _FORK_SERVER
        self._pids: list[int] = []
        self._relayed = 0

    def relay(self, number: int) -> None:
        """Pass on a request to stop, also to ranks that have yet to start. For a signal handler."""
        # Ranks get a terminal's Ctrl-C themselves, and would take ours for a second one.
        self._relayed = signal.SIGUSR1 if number == signal.SIGINT else number
        for pid in self._pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, self._relayed)

    def run(self, target: Callable[[Rank], T]) -> list[T]:
        """Run `target` on each rank and return the results, or raise the first failure."""
        children: list[_Child] = []
        try:
            with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
                size, address = self._world_size, listener.getsockname()
                for index in range(size):
                    rank = Rank(index, size, index, size, address, None if index else listener)
                    children.append(self._start(target, rank))
            self._pids = [one.process.pid for one in children if one.process.pid]
            if self._relayed:
                self.relay(self._relayed)
            return _gather_results(children)
        finally:
            self._pids = []
            hurry = isinstance(sys.exception(), KeyboardInterrupt)
            with stop.held_back():
                _stop(children, _HURRIED_SECONDS if hurry else child.GRACE_SECONDS)

    def _start(self, target: Callable[[Rank], Any], rank: Rank) -> _Child:
        context: Any = multiprocessing.get_context("forkserver" if self._fork else "spawn")
        ours, theirs = zip(*(context.Pipe(duplex=False) for _ in range(2)), strict=True)
        args = (target, rank, *theirs, self._expected, dict(os.environ))
        process = context.Process(target=child.main, args=args, name=f"rank {rank.index}")
        with _starting_a_process():
            process.start()
        for end in theirs:
            end.close()
        return _Child(process, *ours)


def _gather_results(children: list[_Child]) -> list[Any]:
    results: dict[_Child, Any] = {}
    while running := [one for one in children if one not in results]:
        wait([end for one in running for end in (one.pipe, one.process.sentinel)])
        for one in running:
            # In this order: a rank that is already dead has sent all that it ever will.
            if one.process.is_alive() and not one.pipe.poll():
                continue
            succeeded, value = _last_word(one)
            if succeeded:
                results[one] = value
            elif death := _sudden_death([other.process for other in running]):
                raise RankFailure(death)
            else:
                stacks = filter(None, (_forced_stack(children[rank]) for rank in value.silent))
                raise RankFailure("\n".join([value.message, *stacks]), value.lasting)
    return [results[one] for one in children]


def _last_word(one: _Child) -> tuple[bool, Any]:
    with contextlib.suppress(EOFError):
        if one.pipe.poll():
            return one.pipe.recv()
    return False, Failure(f"{one.process.name} left before the run was over.")


def _forced_stack(one: _Child) -> str | None:
    """From a signal handler in C, which works in a rank that was stopped or cannot run Python."""
    one.send(child.SHOW_STACKS)
    one.send(signal.SIGCONT)
    dump = b""
    while one.stacks.poll(0.2 if dump else 2.0) and (more := os.read(one.stacks.fileno(), 65536)):
        dump += more
    main_thread = dump.decode(errors="replace").strip().split("\n\n")[-1].splitlines()[1:]
    frames = "\n".join(reversed(main_thread[:_MOST_FRAMES]))
    return f"Stack of {one.process.name}:\n{frames}" if frames else None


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


def _stop(children: list[_Child], grace_seconds: float) -> None:
    for one in children:
        one.send(child.LEAVE)
    deadline = time.monotonic() + grace_seconds
    for one in children:
        one.process.join(max(0.0, deadline - time.monotonic()))
    for one in children:
        one.process.kill()
        one.process.join()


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
def _starting_a_process() -> Iterator[None]:
    """A signal to the whole group must not kill the fork server, or a rank that is importing."""
    with stop.held_back():  # starting this one lets the signals through again
        multiprocessing.resource_tracker.ensure_running()
    with stop.held_back():
        yield
