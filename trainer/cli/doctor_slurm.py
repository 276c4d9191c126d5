"""`meshmoe doctor hydra/launcher=slurm`: the doctor as a job, with the resources of a run."""

import contextlib
import json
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
from meshmoe.trainer.cli.doctor import doctor
from meshmoe.trainer.cli.main import exit_status
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import parse, to_plain
from meshmoe.trainer.config.slurm import SlurmConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics import folder as run_folder
from meshmoe.trainer.sweep.resources import request

_MINUTES = 15  # a short job is backfilled sooner
_POLL_SECONDS, _SECONDS_FOR_FILES = 3.0, 60.0
_RESULTS = "doctor.json"


def submit(config: RunConfig, slurm: SlurmConfig, seconds: float, path: Path | None) -> int:
    if (rank := rank_from_environment()) is not None and rank.world_size > 1:
        raise UserError("hydra/launcher=slurm starts the ranks itself. Drop it, or the launcher.")
    if slurm.timeout_min == SlurmConfig().timeout_min:
        slurm = replace(slurm, timeout_min=_MINUTES, signal_delay_s=1)
    asked = request(config, slurm, "doctor")
    # A run is warned some minutes before its time is up, so that it saves. This would only stop.
    parameters = asked.parameters | {"signal_delay_s": 1}
    folder = run_folder.create(None, "_doctor")
    snapshot = Snapshot(folder)
    batch = Batch(folder, snapshot.folder, parameters)
    try:
        if slurm.dry_run:
            print("# Nothing was submitted.", batch.script(1), sep="\n")
            return 0
        batch.check(1)
        with run_folder.writing_to(folder):
            snapshot.write()
        results = (path if path and not slurm.wait else folder / _RESULTS).absolute()
        argument = {"config": to_plain(asked.config), "seconds": seconds, "path": str(results)}
        (job,) = batch.submit(run_submitted, [argument])
    finally:
        with contextlib.suppress(OSError):  # a refusal or a dry run leaves nothing behind
            folder.rmdir()
    nodes, ranks, device = asked.allocation
    print(f"submitted job {job.job_id}: doctor, {nodes} x {ranks} ranks on {device}")
    print(f"{'':<9} log {job.log}", flush=True)
    return _follow(job, results, path) if slurm.wait else 0


def run_submitted(submitted: dict[str, Any]) -> NoReturn:
    """What submitit calls on each task. It has taken the signals, and would requeue the job."""
    for number in (signal.SIGCONT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    config, path = parse(RunConfig, submitted["config"]), Path(submitted["path"])
    status = exit_status(lambda: doctor(config, submitted["seconds"], path))
    sys.stdout.flush()
    os._exit(status)


def _follow(job: Submitted, results: Path, path: Path | None) -> int:
    """Wait for the job, and show its log."""
    print("Waiting. Ctrl-C leaves, and the job goes on.", flush=True)
    status = queue.Status("PENDING")
    while status.active:
        time.sleep(_POLL_SECONDS)
        with contextlib.suppress(LaunchError):  # a busy controller
            status = queue.my_jobs().get(job.job_id, queue.FORGOTTEN)
    # A network file system may show a node's last writes late.
    deadline = time.monotonic() + _SECONDS_FOR_FILES * (status.state == "COMPLETED")
    while not (verdict := _verdict(results)).get("finished") and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    with contextlib.suppress(OSError):
        print(Path(job.log).read_text(errors="replace"), end="", flush=True)
    if path is not None and verdict:
        try:
            shutil.copyfile(results, path)
        except OSError as error:
            raise UserError(f"--json: cannot write {path}: {error.strerror}.") from None
    if not verdict.get("finished"):
        raise UserError(f"Job {job.job_id} is {status.state}, and the doctor had not finished.")
    return 0 if verdict["passed"] else 1


def _verdict(results: Path) -> dict[str, Any]:
    try:
        return json.loads(results.read_bytes())
    except (OSError, ValueError):
        return {}
