"""Runs checks in a subprocess, so that a kernel that crashes or hangs does not end its rank.

The parent sends pickled tasks through a pipe, and `serve` answers them one by one. The worker is
started with `python -m`, not by multiprocessing, which would run a user's script again in it.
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
from meshmoe.launch.cpu import share_cores
from meshmoe.launch.rank import Rank
from meshmoe.launch.slurm.snapshot import IMPORT_ROOT
from meshmoe.trainer.checks.devices import device_of
from meshmoe.trainer.checks.result import Result

Task = Callable[[torch.device], Any]

PROGRAM = ["-m", "meshmoe.trainer.checks.worker"]
SECONDS_TO_START, _SECONDS_TO_DIE = 120.0, 5.0
_MAX_MESSAGE_LENGTH = 300
_NO_TF32 = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}  # NVIDIA's containers set it to 1


def _environment() -> dict[str, str]:
    """Return the worker's environment, in which it imports the same meshmoe as this process.

    An installed package needs nothing, and a SLURM job already has its snapshot on PYTHONPATH. But
    `python train.py` runs the checkout's code, which may not be the installed one.
    """
    environment = os.environ | _NO_TF32
    if (IMPORT_ROOT / "train.py").exists():
        paths = [str(IMPORT_ROOT), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment


class Worker:
    """The parent's handle on the subprocess, which starts lazily and restarts after a crash."""

    def __init__(self, rank: Rank, device_type: str) -> None:
        bare_rank = Rank(rank.index, rank.world_size, rank.local_index, rank.local_size)
        self._setup = bare_rank, device_type
        self._process: subprocess.Popen[bytes] | None = None
        self._start_failure: Result | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._kill()

    def run(self, task: Task, seconds: float) -> Any:
        """Return what the task returns, or a `Result` that says why it returned nothing."""
        if self._process is None and self._start_failure is None:
            self._start()
        return self._start_failure or self._request(task, seconds)

    def _start(self) -> None:
        self._pipe, child_pipe = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        # It inherits the signal mask: a request to save and stop must not look like a crash.
        with child_pipe, stop.signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", *PROGRAM, str(child_pipe.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[child_pipe.fileno()],
                env=_environment(),
            )
        if (failure := self._request(self._setup, SECONDS_TO_START)) is not None:
            message = f"the process for the checks did not start: {failure.message}"
            self._start_failure = Result("untried", message=message)
            self._kill()

    def _request(self, request: object, seconds: float) -> Any:
        try:
            self._pipe.send(request)
            if not self._pipe.poll(seconds):
                self._kill()
                return Result("hung", message=f"no answer in {seconds:.0f} s")
            answer, usable = self._pipe.recv()
        except (EOFError, OSError):
            return self._describe_exit()
        if not usable:
            self._kill()
        return answer

    def _describe_exit(self) -> Result:
        """Return a result that says how the process died, with the last line of its output."""
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_DIE)
        code = self._process.returncode or 0
        self._output.seek(0)
        last = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
        self._kill()
        if code == -signal.SIGKILL:
            return Result("untried", message="killed by SIGKILL: the host may be out of memory")
        cause = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"
        return Result(
            "crashed", message=f"{cause}: {last[:_MAX_MESSAGE_LENGTH]}" if last else cause
        )

    def _kill(self) -> None:
        """Kill the process and wait for it, so that its memory on the device is free again."""
        process, self._process = self._process, None
        if process is None:
            return
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver can hold it for ever
            process.communicate(timeout=_SECONDS_TO_DIE)
        self._pipe.close()
        self._output.close()


def serve() -> NoReturn:
    """Run the worker: answer each task with its result, and whether the device is still usable."""
    pipe = Connection(int(sys.argv[-1]))
    os.set_inheritable(pipe.fileno(), False)  # or a compiler's children would keep it open
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    rank, device_type = pipe.recv()
    if (threads := share_cores(rank)) is not None:
        torch.set_num_threads(threads)
    device = device_of(rank, device_type)
    if device_type != "cpu":
        torch.get_device_module(device).set_device(device)
    pipe.send((_attempt(_touch, device), True))
    while True:
        task = pipe.recv()
        for descriptor in (1, 2):  # so that a crash is reported with this task's output only
            os.ftruncate(descriptor, 0)
            os.lseek(descriptor, 0, os.SEEK_SET)
        answer = _attempt(task, device)
        # After an illegal memory access, every call of CUDA in the process fails.
        pipe.send((answer, _attempt(_touch, device) is None))


def _touch(device: torch.device) -> None:
    """Raise if the device can no longer run a kernel."""
    torch.ones(1, device=device).item()


def _attempt(task: Task, device: torch.device) -> Any:
    try:
        return task(device)
    except torch.OutOfMemoryError:
        return Result("untried", message="out of memory")
    except Exception as error:
        text = " ".join(str(error).split())
        return Result("failed", message=f"{type(error).__name__}: {text[:_MAX_MESSAGE_LENGTH]}")


def _exit_with_parent() -> None:
    """Block on stdin, a pipe that closes when the parent dies."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    serve()
