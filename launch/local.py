"""Starts ranks on this machine, collects their results, and lets none outlive the run.

This is what runs when there is no torchrun or srun. CPU ranks on Linux are forked from
multiprocessing's fork server, which imports torch once for all of them, and other ranks are
spawned. The first failure ends all ranks, and is raised in the parent as one `RankFailure`.
"""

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
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

from meshmoe import _logging
from meshmoe.launch import child, stop
from meshmoe.launch.rank import ExpectedErrors, Failure, Rank, RankFailure

T = TypeVar("T")

_USE_FORK_SERVER = sys.platform == "linux"  # macOS's system libraries do not survive a fork
_INTERRUPTED_GRACE_SECONDS = 0.5
_MAX_FRAMES = 14
_KILLED_HINT = (
    " The machine may have run out of memory: try a smaller train.micro_batch_size, "
    "recompute_plan=full, or fewer ranks."
)


class _Child(NamedTuple):
    process: BaseProcess
    pipes: child.Pipes

    def send_signal(self, number: int, kill: Callable[[int, int], None] = os.kill) -> None:
        if self.process.pid is not None and self.process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                kill(self.process.pid, number)

    def log_records(self) -> None:
        """Hand the records that the rank has forwarded so far to this process's loggers."""
        while self.pipes.records.poll():
            try:
                record = self.pipes.records.recv()
            except (EOFError, OSError):  # the rank has exited, perhaps in the middle of a record
                return
            _logging.log_forwarded(record)


class LocalRanks:
    """A group of ranks on this machine. Each call of `run` starts new processes.

    Ranks that will use a GPU must not `fork`: if any import has so much as counted the GPUs, a
    forked child can no longer open one.
    """

    def __init__(
        self, world_size: int, expected: ExpectedErrors = (), *, fork: bool = True
    ) -> None:
        self._world_size, self._expected = world_size, expected
        self._start_method = "forkserver" if fork and _USE_FORK_SERVER else "spawn"
        self._pids: list[int] = []
        self._relayed = 0

    def run(self, target: Callable[[Rank], T]) -> list[T]:
        """Run `target` on each rank and return the results, or raise the first failure."""
        children: list[_Child] = []
        try:
            with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
                size, address = self._world_size, listener.getsockname()
                for index in range(size):
                    rank = Rank(index, size, index, size, address, listener if index == 0 else None)
                    children.append(self._start(target, rank))
            self._pids = [one.process.pid for one in children if one.process.pid]
            if self._relayed:
                self.relay(self._relayed)
            return _gather_results(children)
        finally:
            self._pids = []
            interrupted = isinstance(sys.exception(), KeyboardInterrupt)
            with stop.signals_blocked():
                _stop(children, _INTERRUPTED_GRACE_SECONDS if interrupted else child.GRACE_SECONDS)

    def relay(self, number: int) -> None:
        """Pass a stop signal on to the ranks, also to later ones. Safe in a signal handler."""
        # Ranks get a terminal's Ctrl-C themselves, and would take ours for a second one.
        self._relayed = signal.SIGUSR1 if number == signal.SIGINT else number
        for pid in self._pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, self._relayed)

    def _start(self, target: Callable[[Rank], Any], rank: Rank) -> _Child:
        context: Any = multiprocessing.get_context(self._start_method)
        pairs = [context.Pipe(duplex=False) for _ in child.Pipes._fields]
        readers = child.Pipes(*(reader for reader, _ in pairs))
        writers = child.Pipes(*(writer for _, writer in pairs))
        args = (target, rank, writers, self._expected, dict(os.environ), _logging.forwarded_level())
        process = context.Process(target=child.main, args=args, name=f"rank {rank.index}")
        with _shielded_from_signals(), _without_missing_main_file():
            process.start()
        for writer in writers:
            writer.close()
        return _Child(process, readers)


def _gather_results(children: list[_Child]) -> list[Any]:
    """Wait for every rank's result, and log the records that the ranks forward meanwhile."""
    results: dict[_Child, Any] = {}
    while running := [one for one in children if one not in results]:
        events: list[Any] = []
        for one in running:
            events += one.pipes.outcome, one.pipes.records, one.process.sentinel
        wait(events)
        for one in running:
            one.log_records()
            # Test in this order: a rank that is already dead has sent all that it ever will.
            if one.process.is_alive() and not one.pipes.outcome.poll():
                continue
            succeeded, value = _read_outcome(one)
            if succeeded:
                results[one] = value
            elif death := _describe_death([other.process for other in running]):
                raise RankFailure(death)
            else:
                stacks = [_dump_stack(children[rank]) for rank in value.unresponsive]
                message = "\n".join([value.message, *filter(None, stacks)])
                raise RankFailure(message, value.permanent)
    return [results[one] for one in children]


def _read_outcome(one: _Child) -> tuple[bool, Any]:
    with contextlib.suppress(EOFError):
        if one.pipes.outcome.poll():
            return one.pipes.outcome.recv()
    return False, Failure(f"{one.process.name} exited before the run was over.")


def _describe_death(processes: list[BaseProcess]) -> str | None:
    """Describe a rank that has died, if any has.

    Its death breaks its peers' connections, so their errors are only the symptom.
    """
    wait([process.sentinel for process in processes], timeout=0.5)
    for process in processes:
        code = process.exitcode
        if not code:
            continue
        if code > 0:
            return f"{process.name} exited with status {code}."
        hint = _KILLED_HINT if -code == signal.SIGKILL else ""
        return f"{process.name} was killed by {signal.Signals(-code).name}.{hint}"
    return None


def _dump_stack(one: _Child) -> str | None:
    """Return the main thread's stack of a rank that is suspended, or stuck outside Python.

    faulthandler's signal handler is written in C, so it runs even where Python code cannot.
    """
    one.send_signal(child.DUMP_STACKS, child.signal_main_thread)
    one.send_signal(signal.SIGCONT)
    dump, pipe = b"", one.pipes.stacks
    while pipe.poll(0.2 if dump else 2.0) and (more := os.read(pipe.fileno(), 65536)):
        dump += more
    # The main thread comes last, with a heading and then its innermost frame.
    main_thread = dump.decode(errors="replace").strip().split("\n\n")[-1].splitlines()[1:]
    frames = "\n".join(reversed(main_thread[:_MAX_FRAMES]))
    return f"Stack of {one.process.name}:\n{frames}" if frames else None


def _stop(children: list[_Child], grace_seconds: float) -> None:
    """Ask the ranks to exit, kill those that have not in time, and log their last records."""
    for one in children:
        one.send_signal(child.EXIT)
    deadline = time.monotonic() + grace_seconds
    for one in children:
        one.process.join(max(0.0, deadline - time.monotonic()))
    for one in children:
        one.process.kill()
        one.process.join()
    for one in children:
        one.log_records()


def start_fork_server(modules: Sequence[str]) -> None:
    """Start the fork server, which imports `modules` in the background for the ranks to inherit."""
    if not _USE_FORK_SERVER:
        return
    multiprocessing.set_forkserver_preload(list(modules))
    # The server must import the same meshmoe and torch as this process. Python 3.11's ignores the
    # search path that multiprocessing hands it, and would prefer a copy in the working folder.
    search_path = os.pathsep.join(sys.path)
    with _environment(PYTHONSAFEPATH="1", PYTHONPATH=search_path), _shielded_from_signals():
        multiprocessing.forkserver.ensure_running()


@atexit.register
def _stop_fork_server() -> None:
    """Kill the server, which would otherwise go on importing for seconds after a quick refusal."""
    pid = getattr(multiprocessing.forkserver._forkserver, "_forkserver_pid", None)
    if pid is not None:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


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
def _shielded_from_signals() -> Iterator[None]:
    """Start processes with the stop signals blocked.

    A signal to the process group must not kill the fork server, or a rank that is still importing.
    """
    with stop.signals_blocked():  # starting the tracker unblocks signals, so it goes first
        multiprocessing.resource_tracker.ensure_running()
    with stop.signals_blocked():
        yield


@contextlib.contextmanager
def _without_missing_main_file() -> Iterator[None]:
    """Keep ranks from importing a script that was read from stdin, whose file is "<stdin>"."""
    main = sys.modules["__main__"]
    if getattr(main, "__file__", None) != "<stdin>":
        yield
        return
    del main.__file__
    try:
        yield
    finally:
        main.__file__ = "<stdin>"
