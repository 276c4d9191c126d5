"""Runs each part in a separate process, within a time limit."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmarks.runs import ROOT

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Part:
    """A Python command. Its last line of output sums it up, and it exits with 0 if it passed."""

    name: str
    arguments: tuple[str, ...]
    needs: tuple[str, ...] = ()  # packages


@dataclass(frozen=True)
class Stage:
    """Parts that run at the same time."""

    parts: Sequence[Part]
    weight: float  # the remaining time is divided in proportion to this


@dataclass(frozen=True)
class Result:
    name: str
    outcome: Literal["passed", "FAILED", "TIMED OUT", "NOT RUN"]
    seconds: float
    summary: str
    output: str = ""
    errors: str = ""


class Runner:
    """Runs parts, writes their output under `logs`, and passes each result to `record`."""

    def __init__(
        self, logs: Path, environment: Mapping[str, str], record: Callable[[Result], None]
    ) -> None:
        self._logs, self._environment, self._record = logs, environment, record
        self.missing: set[str] = set()  # packages

    def run_stages(self, stages: Sequence[Stage], deadline: float) -> None:
        """Run the stages in order. The time that a stage does not use goes to the later ones."""
        for index, stage in enumerate(stages):
            fraction = stage.weight / sum(later.weight for later in stages[index:])
            self.run_together(stage.parts, fraction * (deadline - time.monotonic()))

    def run_together(self, parts: Sequence[Part], seconds: float) -> bool:
        """Run these parts at the same time, and return whether all passed."""
        started, passed = time.monotonic(), 0
        running: dict[Part, subprocess.Popen[bytes]] = {}
        try:
            for part in parts:
                if absent := [package for package in part.needs if package in self.missing]:
                    self._record(Result(part.name, "NOT RUN", 0, f"needs {', '.join(absent)}"))
                else:
                    running[part] = self._start(part)
            while running:
                time.sleep(_POLL_SECONDS)
                elapsed = time.monotonic() - started
                for part, process in list(running.items()):
                    status = process.poll()
                    if status is not None or elapsed > seconds:
                        _kill_group(running.pop(part))
                        self._record(self._result(part, status, elapsed))
                        if status == 0:
                            passed += 1
        finally:
            for process in running.values():
                _kill_group(process)
        return passed == len(parts)

    def _files(self, part: Part) -> tuple[Path, Path]:
        return self._logs / f"{part.name}.out", self._logs / f"{part.name}.err"

    def _start(self, part: Part) -> subprocess.Popen[bytes]:
        output, errors = self._files(part)
        with output.open("wb") as stdout, errors.open("wb") as stderr:
            return subprocess.Popen(
                [sys.executable, *part.arguments],
                cwd=ROOT,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    def _result(self, part: Part, status: int | None, seconds: float) -> Result:
        output, errors = (file.read_text(errors="replace").rstrip() for file in self._files(part))
        last, last_error = (text.rpartition("\n")[2].strip("= ") for text in (output, errors))
        if status is None:
            summary = f"stopped after: {last}" if last else "stopped before any output"
            return Result(part.name, "TIMED OUT", seconds, summary, output, errors)
        if status == 0:
            return Result(part.name, "passed", seconds, last, output, errors)
        if status < 0:
            summary = f"killed: {signal.strsignal(-status)}"
        else:
            raised = "Traceback" in errors or last_error.startswith("error:")
            summary = last_error if raised or not last else last
        return Result(part.name, "FAILED", seconds, summary, output, errors)


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kill what the part has started too. Waits briefly: a driver can hold a killed process."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)
