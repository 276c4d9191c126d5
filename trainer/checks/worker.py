"""Runs checks in a process of their own, which may crash or hang and take nothing else with it.

It is started as a program, not by multiprocessing, which would run a user's script again in it.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from types import TracebackType
from typing import Any, NoReturn, Self

import torch

from meshmoe.launch import stop
from meshmoe.launch.local import share_cores
from meshmoe.launch.rank import Rank
from meshmoe.trainer.checks.devices import device_of
from meshmoe.trainer.checks.result import Result

Task = Callable[[torch.device], Any]

PROGRAM = ["-m", "meshmoe.trainer.checks.worker"]
SECONDS_TO_START, _SECONDS_TO_DIE = 120.0, 5.0
_MOST_LETTERS = 300
_TRUE_FP32 = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}  # NVIDIA's containers set it to 1


class Worker:
    """The process starts with the first task, and again after one has ended it."""

    def __init__(self, rank: Rank, device_type: str) -> None:
        place = Rank(rank.index, rank.world_size, rank.local_index, rank.local_size)
        self._greeting = place, device_type
        self._process: subprocess.Popen[bytes] | None = None
        self._cannot_start: Result | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._end()

    def run(self, task: Task, seconds: float) -> Any:
        """Return what the task returns, or a `Result` that says why it returned nothing."""
        if self._process is None and self._cannot_start is None:
            self._start()
        return self._cannot_start or self._ask(task, seconds)

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        path = os.pathsep.join(entry for entry in sys.path if entry)
        # It inherits the mask: a request to save and stop must not pass for a kernel's crash.
        with theirs, stop.held_back():
            self._process = subprocess.Popen(
                [sys.executable, "-P", *PROGRAM, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=os.environ | _TRUE_FP32 | {"PYTHONPATH": path},
            )
        if (trouble := self._ask(self._greeting, SECONDS_TO_START)) is not None:
            message = f"the process for the checks did not start: {trouble.message}"
            self._cannot_start = Result("untried", message=message)
            self._end()

    def _ask(self, request: object, seconds: float) -> Any:
        try:
            self._pipe.send(request)
            if not self._pipe.poll(seconds):
                self._end()
                return Result("hung", message=f"no answer in {seconds:.0f} s")
            answer, usable = self._pipe.recv()
        except (EOFError, OSError):
            return self._death()
        if not usable:
            self._end()
        return answer

    def _death(self) -> Result:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_DIE)
        code = self._process.returncode or 0
        self._output.seek(0)
        last = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
        self._end()
        if code == -signal.SIGKILL:
            return Result("untried", message="killed by SIGKILL: the host may be out of memory")
        cause = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"
        return Result("crashed", message=f"{cause}: {last[:_MOST_LETTERS]}" if last else cause)

    def _end(self) -> None:
        """Wait for the process to go, so that its memory on the device is free again."""
        process, self._process = self._process, None
        if process is None:
            return
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver can hold it for ever
            process.communicate(timeout=_SECONDS_TO_DIE)
        self._pipe.close()
        self._output.close()


def serve() -> NoReturn:
    """Answer each task with its result, and with whether the device can still be used."""
    pipe = Connection(int(sys.argv[-1]))
    os.set_inheritable(pipe.fileno(), False)  # or a compiler's processes would hide our death
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    rank, device_type = pipe.recv()
    if (threads := share_cores(rank)) is not None:
        torch.set_num_threads(threads)
    device = device_of(rank, device_type)
    if device_type != "cpu":
        torch.get_device_module(device).set_device(device)
    pipe.send((_attempt(_touch, device), True))
    while True:
        task = pipe.recv()
        for stream in (1, 2):  # so that a crash is told with this task's own last words
            os.ftruncate(stream, 0)
            os.lseek(stream, 0, os.SEEK_SET)
        answer = _attempt(task, device)
        # After an illegal memory access, every call of CUDA in the process fails.
        pipe.send((answer, _attempt(_touch, device) is None))


def _touch(device: torch.device) -> None:
    torch.ones(1, device=device).item()


def _attempt(task: Task, device: torch.device) -> Any:
    try:
        return task(device)
    except torch.OutOfMemoryError:
        return Result("untried", message="out of memory")
    except Exception as error:
        text = " ".join(str(error).split())
        return Result("failed", message=f"{type(error).__name__}: {text[:_MOST_LETTERS]}")


def _leave_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    serve()
