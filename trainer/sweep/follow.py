"""Waits for submitted jobs, and finds out how each has ended."""

import contextlib
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from meshmoe.launch.rank import LaunchError
from meshmoe.launch.slurm import queue
from meshmoe.launch.slurm.submit import Submitted
from meshmoe.trainer.sweep.entry import Entry

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 15.0  # seconds between two questions to the controller
_SECONDS_FOR_FILES = 60.0  # a network file system may show a node's last writes that late
_LOG_BYTES, _ERROR_LINES, _LAST_LINES = 200_000, 80, 12
_TASK_ENDED, _ENDED_BY_THE_ERROR = "srun: error", ("Exited with exit code 1", "Terminated")


def follow(jobs: Sequence[tuple[Entry, Submitted]]) -> None:
    if jobs:
        print("Waiting. Ctrl-C leaves, and the jobs go on.", flush=True)
    started, silent = time.monotonic(), False
    shown: dict[Submitted, str] = {}
    while waiting := [(entry, job) for entry, job in jobs if entry.state == "queued"]:
        time.sleep(min(_LONGEST_PAUSE, _FIRST_PAUSE + (time.monotonic() - started) / 30))
        try:
            statuses, silent = queue.my_jobs(), False
        except LaunchError as error:
            if not silent:
                print(f"warning: {error} Still waiting.", file=sys.stderr, flush=True)
            silent = True
            continue
        for entry, job in waiting:
            status = statuses.get(job.job_id, queue.FORGOTTEN)
            text = status.state.lower() if status != queue.FORGOTTEN else "ended"
            if status.state == "PENDING" and status.reason != "None":
                text += f" ({status.reason})"
            if shown.get(job) != text and text != "completing":
                shown[job] = text
                print(f"{time.strftime('%H:%M:%S'):<9} job {job.job_id}: {text}", flush=True)
            if not status.active:
                _settle(entry, job, status)


def _settle(entry: Entry, job: Submitted, status: queue.Status) -> None:
    deadline = time.monotonic() + _SECONDS_FOR_FILES * (status.state == "COMPLETED")
    while not entry.collect():
        if time.monotonic() >= deadline:
            entry.fail(what_ended(job, status))
            return
        time.sleep(_FIRST_PAUSE)


def what_ended(job: Submitted, status: queue.Status) -> str:
    """For a job that left the queue before its last step."""
    state = "has ended" if status == queue.FORGOTTEN else f"is {status.state}"
    ended, (error, last) = f"SLURM job {job.job_id} {state}.", _read_log(Path(job.log))
    lines = [*error, f"  {ended}"] if error else [f"{ended} Its log ends:", *last]
    return "\n".join([*lines, f"  log {job.log}"])


def _read_log(log: Path) -> tuple[list[str], list[str]]:
    """The error that the ranks showed in the last attempt, if any, and the last lines."""
    lines = ["(there is none: do the nodes share this folder?)"]
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    start = max((at for at, line in enumerate(lines) if line.startswith("meshmoe: ")), default=0)
    first = next((at for at in range(start, len(lines)) if lines[at].startswith("error: ")), None)
    if first is None:
        return [], lines[-_LAST_LINES:]
    # A rank that was killed cannot speak, and srun names it before or after its peers complain.
    deaths = [line for line in lines[start:first] if line.startswith(_TASK_ENDED)]
    error = [lines[first].removeprefix("error: ")]
    for line in lines[first + 1 :]:
        died = line.startswith(_TASK_ENDED) and not line.endswith(_ENDED_BY_THE_ERROR)
        (deaths if died else error).append(line)
    if len(error) > _ERROR_LINES:  # a traceback ends with what matters most
        error[_ERROR_LINES // 2 : -_ERROR_LINES // 2] = ["  ..."]
    return [*deaths, *error], []
