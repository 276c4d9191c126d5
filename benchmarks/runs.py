"""Runs the trainer as a user would, and reads what it logged."""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

Rows = list[dict[str, float]]

_ERROR_LINES = 8
_POLL_SECONDS = 0.5


class RunFailed(Exception):
    """The message is the end of what the run wrote to stderr."""


def python(*args: str, done: Callable[[], bool] = lambda: False) -> str:
    """Run a fresh interpreter and return its stdout. It is killed as soon as `done()` is true."""
    pipe = subprocess.PIPE
    command = [sys.executable, *args]
    with subprocess.Popen(command, cwd=ROOT, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            while True:
                try:
                    out, errors = process.communicate(timeout=_POLL_SECONDS)
                    break
                except subprocess.TimeoutExpired:
                    if done():
                        process.kill()  # asked to stop, it would first save
                        return process.communicate()[0]
        finally:
            process.kill()
    if status := process.returncode:
        lines = [line for line in errors.splitlines() if line.strip(" ^~")][-_ERROR_LINES:]
        if status < 0:
            lines.append(f"killed by {signal.Signals(-status).name}")
        raise RunFailed("\n".join(lines) or f"exit status {status}")
    return out


def run_module(name: str, *args: str) -> Any:
    """Run a module, and return the JSON value on the last line of its output."""
    return json.loads(python("-m", name, *args).splitlines()[-1])


def read_metrics(folder: Path | str) -> Rows:
    """Return the rows of a run's metrics.jsonl."""
    return list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))


def has_logged(folder: Path | str, step: int) -> bool:
    """Return whether a run that may still be going has logged this step."""
    try:
        return read_metrics(folder)[-1]["step"] >= step
    except (FileNotFoundError, IndexError, json.JSONDecodeError):  # not yet written
        return False


def run_ours(overrides: list[str], last_step: int | None = None) -> Rows:
    """Run train.py and return its metrics.

    Given `last_step`, stop there: the final save and sample can take longer than the run.
    """
    with tempfile.TemporaryDirectory() as folder:

        def done() -> bool:
            return last_step is not None and has_logged(folder, last_step)

        python("train.py", *overrides, f"run_dir={folder}", done=done)
        return read_metrics(folder)
