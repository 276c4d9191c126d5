"""Runs `meshmoe doctor` as a SLURM job, on the resources that a training job would get."""

import contextlib
import json
import logging
import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.rank import LaunchError
from meshmoe.launch.slurm import queue
from meshmoe.launch.slurm.snapshot import Snapshot
from meshmoe.launch.slurm.submit import Batch, Submitted
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import parse, to_plain
from meshmoe.trainer.config.slurm import SlurmConfig
from meshmoe.trainer.doctor.start import run_doctor
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import writing_to
from meshmoe.trainer.metrics import folder as run_folder
from meshmoe.trainer.run.exit_status import exit_status
from meshmoe.trainer.sweep.monitor import log_submission, wait_for_result
from meshmoe.trainer.sweep.resources import build_request

logger = logging.getLogger(__name__)

_DEFAULT_TIME_LIMIT_MINUTES = 15  # SLURM backfills a short job sooner
_POLL_SECONDS = 3.0


def submit_doctor(
    config: RunConfig, slurm: SlurmConfig, timeout: float, json_path: Path | None
) -> int:
    """Submit the doctor, wait for it unless `slurm.wait` is off, and return the exit status."""
    rank = rank_from_environment()
    if rank is not None and rank.world_size > 1:
        raise UserError("hydra/launcher=slurm starts the ranks itself. Drop it, or the launcher.")
    # A training job is signalled early so that it can save. The doctor would only lose that time.
    slurm = replace(slurm, signal_delay_s=1)
    if slurm.timeout_min == SlurmConfig().timeout_min:
        slurm = replace(slurm, timeout_min=_DEFAULT_TIME_LIMIT_MINUTES)
    request = build_request(config, slurm, "doctor")

    folder = run_folder.create_new("_doctor")
    results = folder / "doctor.json"
    if json_path is not None and not slurm.wait:  # this process will not be there to copy the file
        results = json_path.absolute()
    snapshot = Snapshot(folder)
    batch = Batch(folder, snapshot.folder, request.parameters)
    try:
        if slurm.dry_run:
            logger.info("# Nothing was submitted.\n%s", batch.script(1))
            return 0
        batch.check(1)
        with writing_to(folder):
            snapshot.write()
        argument = {"config": to_plain(request.config), "timeout": timeout, "path": str(results)}
        (job,) = batch.submit(run_submitted, [argument])
    finally:
        with contextlib.suppress(OSError):  # it is empty only after a refusal or a dry run
            folder.rmdir()
    log_submission("submitted", "doctor", job, request.allocation)
    return _wait_and_report(job, results, json_path) if slurm.wait else 0


def run_submitted(submitted: dict[str, Any]) -> NoReturn:
    """Run the doctor. submitit calls this in every task of the job."""
    # submitit has installed signal handlers that would requeue the job.
    for number in (signal.SIGCONT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    config = parse(RunConfig, submitted["config"])
    status = exit_status(lambda: run_doctor(config, submitted["timeout"], Path(submitted["path"])))
    sys.stdout.flush()
    os._exit(status)


def _wait_and_report(job: Submitted, results: Path, json_path: Path | None) -> int:
    """Wait for the job, show its log, copy its results, and return the exit status."""
    logger.info("Waiting. Ctrl-C stops waiting, and the job keeps running.")
    status = queue.Status("PENDING")
    while status.active:
        time.sleep(_POLL_SECONDS)
        with contextlib.suppress(LaunchError):  # the controller is busy
            status = queue.my_jobs().get(job.job_id, queue.PURGED)
    finished = wait_for_result(lambda: _read_report(results).get("finished", False), status)
    report = _read_report(results)
    with contextlib.suppress(OSError):
        logger.info(Path(job.log).read_text(errors="replace").removesuffix("\n"))
    if json_path is not None and report:
        try:
            shutil.copyfile(results, json_path)
        except OSError as error:
            raise UserError(f"--json: cannot write {json_path}: {error.strerror}.") from None
    if not finished:
        raise UserError(f"Job {job.job_id} is {status.state}, and the doctor had not finished.")
    return 0 if report["passed"] else 1


def _read_report(results: Path) -> dict[str, Any]:
    try:
        return json.loads(results.read_bytes())
    except (OSError, ValueError):
        return {}
