"""Waits for submitted SLURM jobs, and explains a failure from the job's log."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from meshmoe.launch.rank import LaunchError
from meshmoe.launch.slurm import queue
from meshmoe.launch.slurm.submit import Submitted
from meshmoe.trainer.run.preflight import Allocation
from meshmoe.trainer.sweep.jobs import Trial

logger = logging.getLogger(__name__)

_MIN_POLL_SECONDS = 1.0
_MAX_POLL_SECONDS = 15.0
_FILE_SYSTEM_LAG_SECONDS = 60.0  # a network file system may show a node's last writes this late

_LOG_TAIL_BYTES = 200_000
_MAX_ERROR_LINES = 80
_LAST_LINES = 12  # shown if the log holds no error
_SRUN_ERROR = "srun: error"
# How srun reports the ranks that exit because of an error that has already been shown.
_CONSEQUENCES = "Exited with exit code 1", "Terminated"


def log_submission(verb: str, name: str, job: Submitted, allocation: Allocation) -> None:
    """Tell the user a job's id, its size and the path of its log."""
    nodes, ranks_per_node, device = allocation
    logger.info(f"{verb:<9} job {job.job_id}: {name}, {nodes} x {ranks_per_node} ranks on {device}")
    logger.info(f"{'':<9} log {job.log}")


def poll_queue() -> Iterator[dict[str, queue.Status]]:
    """Yield the user's jobs after each pause, and outlast a controller that gives no answer."""
    started, warned = time.monotonic(), False
    while True:
        # Poll less often as time passes, to spare the controller.
        time.sleep(min(_MAX_POLL_SECONDS, _MIN_POLL_SECONDS + (time.monotonic() - started) / 30))
        try:
            statuses = queue.my_jobs()
        except LaunchError as error:
            if not warned:
                logger.warning("%s Still waiting.", error)
            warned = True
            continue
        warned = False
        yield statuses


def wait_for_jobs(jobs: Sequence[tuple[Trial, Submitted]]) -> None:
    """Poll the queue until every job has ended. Log changes of state, and record the results."""
    if jobs:
        logger.info("Waiting. Ctrl-C stops waiting, and the jobs keep running.")
    last_shown: dict[Submitted, str] = {}
    polls = poll_queue()
    while queued := [(trial, job) for trial, job in jobs if trial.state == "queued"]:
        statuses = next(polls)
        for trial, job in queued:
            status = statuses.get(job.job_id, queue.PURGED)
            text = _status_text(status)
            if text not in (last_shown.get(job), "completing"):
                last_shown[job] = text
                logger.info(f"{time.strftime('%H:%M:%S'):<9} job {job.job_id}: {text}")
            if not status.active and not wait_for_result(trial.read_result, status):
                trial.fail(describe_ending(job, status))


def wait_for_result(read_result: Callable[[], bool], status: queue.Status) -> bool:
    """Return whether an ended job's result can be read. Retry for a while if the job succeeded."""
    deadline = time.monotonic() + _FILE_SYSTEM_LAG_SECONDS
    while not read_result():
        if status.state != "COMPLETED" or time.monotonic() >= deadline:
            return False
        time.sleep(_MIN_POLL_SECONDS)
    return True


def _status_text(status: queue.Status) -> str:
    if status == queue.PURGED:
        return "ended"
    if status.state == "PENDING" and status.reason != "None":
        return f"pending ({status.reason})"
    return status.state.lower()


def describe_ending(job: Submitted, status: queue.Status) -> str:
    """Explain why a job left the queue before its last step, with the error from its log."""
    state = "has ended" if status == queue.PURGED else f"is {status.state}"
    ended = f"SLURM job {job.job_id} {state}."
    log = _log_tail(Path(job.log))
    if error := _error_lines(log):
        lines = [*error, f"  {ended}"]
    else:
        lines = [f"{ended} Its log ends:", *log[-_LAST_LINES:]]
    return "\n".join([*lines, f"  log {job.log}"])


def _log_tail(log: Path) -> list[str]:
    with contextlib.suppress(OSError), log.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _LOG_TAIL_BYTES))
        return file.read().decode(errors="replace").splitlines()
    return ["(there is none: do the nodes share this folder?)"]


def _error_lines(log: list[str]) -> list[str]:
    """Return the error that the ranks printed in the job's last attempt, if there is one."""
    # A requeued job appends to its log, and each attempt begins with the run's banner.
    banners = [index for index, line in enumerate(log) if line.startswith("meshmoe: ")]
    attempt = log[max(banners, default=0) :]
    first = next((index for index, line in enumerate(attempt) if line.startswith("error: ")), None)
    if first is None:
        return []
    # A killed rank prints nothing, and its peers report a lost connection. The real cause is then
    # srun's line about the dead rank, which may come before or after theirs, so it is moved first.
    deaths = [line for line in attempt[:first] if line.startswith(_SRUN_ERROR)]
    error = [attempt[first].removeprefix("error: ")]
    for line in attempt[first + 1 :]:
        if line.startswith(_SRUN_ERROR) and not line.endswith(_CONSEQUENCES):
            deaths.append(line)
        else:
            error.append(line)
    if len(error) > _MAX_ERROR_LINES:  # drop the middle, as a traceback ends with its exception
        half = _MAX_ERROR_LINES // 2
        error[half:-half] = ["  ..."]
    return [*deaths, *error]
