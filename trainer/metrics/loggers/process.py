"""Runs a logger in a `multiprocessing` child, so that training never waits for it or dies of it.

    training loop --queue--> sender thread --pipe--> logger process --> wandb or TensorBoard

`LoggerProcess.write` only appends to the queue. Whatever can block, from starting the process to
filling its pipe, happens on the sender thread. If the logger raises, dies or hangs, the run warns
once and goes on. The process is killed when the run ends, and kills itself if rank 0 dies.

A `ProcessPoolExecutor` would not do: it cannot kill a worker that hangs, and waits for it at exit.
"""

import contextlib
import importlib
import multiprocessing
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, Protocol

from meshmoe.launch import stop

NEW_RUN_ID = "new_run_id"  # a row's key: after a rollback, wandb starts over under this id

_START_SECONDS = 120.0  # imports from a cluster's file system can take a minute
_FINISH_SECONDS = 45.0  # a failed run waits a third of that, as it has an error to show
_ORPHAN_SECONDS = 5.0  # for the logger to write what it has, after rank 0 was killed
_MAX_QUEUED_ROWS = 100_000


class RunInfo(NamedTuple):
    """What a logger needs to open a run."""

    config: dict[str, Any]  # the resolved config
    folder: str
    step: int  # the first row comes after this step
    run_id: str
    is_new: bool  # whether wandb has not seen this id
    offline: bool = False


class Writer(Protocol):
    """A logger. The module that `logger.kind` names has a `Writer`, built from a `RunInfo`."""

    def write(self, row: dict[str, Any]) -> None: ...

    def close(self, *, failed: bool) -> None: ...


class _End(NamedTuple):
    """Follows the last row."""

    failed: bool


class _LoggerFailed(Exception):
    """Its message is the cause, for the warning."""


class LoggerProcess:
    """Rank 0's handle on the logger. `say` shows a line to the user, from any thread."""

    def __init__(self, run: RunInfo, say: Callable[[str], None]) -> None:
        self._kind, self._say = run.config["logger"]["kind"], say
        self._queue: queue.SimpleQueue[dict[str, Any] | _End] = queue.SimpleQueue()
        self._process: BaseProcess | None = None
        self._kill_lock = threading.Lock()
        self._given_up = False
        self._sender = threading.Thread(target=self._send_rows, args=[run], daemon=True)
        self._sender.start()
        # At exit, multiprocessing waits for its children, which is forever if nobody calls `close`.
        # Unlike `atexit`, this hook also runs in a rank that is itself a multiprocessing child.
        self._finalize = multiprocessing.util.Finalize(None, self._kill, exitpriority=0)

    def write(self, row: Mapping[str, Any]) -> None:
        """Queue a row, without waiting for the logger."""
        if self._queue.qsize() >= _MAX_QUEUED_ROWS:
            self._give_up("it takes no more rows")
        if not self._given_up:
            self._queue.put(dict(row))

    def close(self, *, failed: bool) -> None:
        """Give the logger a limited time to write its rows, and then kill it."""
        self._queue.put(_End(failed))
        seconds = _FINISH_SECONDS / 3 if failed else _FINISH_SECONDS
        self._sender.join(seconds)
        if self._sender.is_alive():
            cause = f"it did not finish within {seconds:g} s"
            if self._kind == "wandb":
                cause += "; `wandb sync` uploads what it has written"
            self._give_up(cause)
        self._finalize()

    def _send_rows(self, run: RunInfo) -> None:
        try:
            process, pipe = self._start_online_or_offline(run)
            with contextlib.suppress(ConnectionError):  # the reply says why it stopped reading
                while not isinstance(message := self._queue.get(), _End):
                    pipe.send(message)
                pipe.send(message)
            _await_success(pipe)
            wait([process.sentinel])  # let its libraries' exit handlers run
        except (_LoggerFailed, OSError) as error:
            self._give_up(str(error))
        finally:
            self._kill()

    def _start_online_or_offline(self, run: RunInfo) -> tuple[BaseProcess, Connection]:
        try:
            return self._start(run)
        except _LoggerFailed as error:
            if self._kind != "wandb" or self._given_up:
                raise
            self._kill()
            started = self._start(run._replace(offline=True))
            self._say(f"warning: wandb logs offline, for `wandb sync` to upload: {error}")
            return started

    def _start(self, run: RunInfo) -> tuple[BaseProcess, Connection]:
        # A forked child would inherit the rank's CUDA context, threads and folder lock.
        context = multiprocessing.get_context("spawn")
        pipe, child_pipe = context.Pipe()
        process = context.Process(target=_run_logger, args=(run, child_pipe), name=self._kind)
        # Both processes inherit blocked stop signals. Starting the tracker unblocks some again.
        with stop.signals_blocked():
            multiprocessing.resource_tracker.ensure_running()
        with child_pipe, stop.signals_blocked(), _standalone_child():
            process.start()
        self._process = process
        if not pipe.poll(_START_SECONDS):
            raise _LoggerFailed(f"it did not start within {_START_SECONDS:g} s")
        _await_success(pipe)
        return process, pipe

    def _give_up(self, cause: str) -> None:
        if not self._given_up:
            self._given_up = True
            self._say(
                f"warning: {self._kind} gets no more of this run, and metrics.jsonl has every "
                f"row: {cause}"
            )
        self._kill()

    def _kill(self) -> None:
        with self._kill_lock:
            process = self._process
            if process is not None and process.pid is not None and process.is_alive():
                process.kill()
                # And its children, if it got as far as starting its process group.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()


def _await_success(pipe: Connection) -> None:
    """Wait for the logger's reply: None once it has opened and once it has closed, or an error."""
    try:
        error = pipe.recv()
    except (EOFError, ConnectionError):
        error = "its process died"
    if error is not None:
        raise _LoggerFailed(error)


@contextlib.contextmanager
def _standalone_child() -> Iterator[None]:
    """Lift two rules of `spawn` that do not suit a child which needs nothing of its parent.

    `spawn` runs the parent's main script again in the child, so a one-rank script with no
    `__main__` guard would train twice. It skips a main module whose spec is named `__main__`.
    And it refuses children to a daemonic process, such as a `Pool` worker, as they might be
    orphaned. This child exits with its parent.
    """
    main, current = sys.modules["__main__"], multiprocessing.current_process()
    spec, daemon = getattr(main, "__spec__", None), current.daemon
    main.__spec__, current.daemon = ModuleSpec("__main__", None), False
    try:
        yield
    finally:
        main.__spec__, current.daemon = spec, daemon


def _run_logger(run: RunInfo, pipe: Connection) -> None:
    """The logger process: open the run, write each row, and close it."""
    os.setsid()  # with no terminal, wandb cannot prompt for an API key
    for number in stop.SIGNALS:  # SLURM sends them to every process, but rank 0 says when to end
        signal.signal(number, signal.SIG_IGN)
    os.dup2(2, 1)  # keep the libraries' prints out of the run's stdout
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    reply = None
    try:
        module = importlib.import_module(f"{__package__}.{run.config['logger']['kind']}")
        writer: Writer = module.Writer(run)
        pipe.send(None)
        while not isinstance(message := _receive(pipe), _End):
            writer.write(message)
        writer.close(failed=message.failed)
    except Exception as error:
        reply = str(error).strip().partition("\n")[0] or repr(error)
    with contextlib.suppress(ConnectionError), pipe:
        pipe.send(reply)


def _receive(pipe: Connection) -> dict[str, Any] | _End:
    try:
        return pipe.recv()
    except (EOFError, OSError):  # rank 0 was killed
        return _End(failed=True)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    time.sleep(_ORPHAN_SECONDS)
    os.killpg(0, signal.SIGKILL)
