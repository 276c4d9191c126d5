"""`meshmoe train`"""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from launch.torchrun import rank_from_environment, under_torchrun
from trainer.commands.compose.app import App
from trainer.commands.preflight import least_world_size, local_ranks, prepare_job
from trainer.commands.ranks import expect_ranks, supervise
from trainer.config.job import Job
from trainer.config.run import RunConfig
from trainer.metrics import folder as run_folder


def main(argv: Sequence[str]) -> int:
    app = App("train", argv, sweeps=True)
    if app.show():
        return 0
    if app.args.multirun:
        app.sweep(_sweep_job)
    else:
        train(app.config())
    return 0


def train(config: RunConfig) -> float | None:
    """Returns the final evaluation loss, or else the final training loss."""
    expect_ranks(least_world_size(config))
    job = prepare_job(config)
    from trainer.commands.train_rank import train_rank
    from trainer.memory import require_room

    require_room(job, local_ranks(job))
    if rank_from_environment() is None:  # a launcher's rank 0 looks for itself
        _check_folder(job)
        if config.launch.max_restarts:  # every attempt must find the same folder
            job = job.in_folder(str(run_folder.create(config.run_dir)))
    ending, relayed = supervise(partial(train_rank, job), job)
    if number := relayed or ending.stop_signal:
        # A sweep, or a script's next command, must not go on. But torchrun restarts what fails.
        raise SystemExit(0 if under_torchrun() else 128 + number)
    return ending.loss


def _check_folder(job: Job) -> None:
    """All that can be refused without reading the tensors."""
    from trainer.resume import find_start, require_run_dir

    require_run_dir(run_dir := job.config.run_dir)
    used = run_dir is not None and Path(run_dir, run_folder.LOCK).exists()
    with run_folder.locked(Path(run_dir or "").absolute()) if used else contextlib.nullcontext():
        find_start(job, "", lambda checkpoint: None)


def _sweep_job(config: RunConfig, sweep_dir: str, swept: list[str]) -> float | None:
    name = re.sub(r"[^\w.,=+-]+", "_", ",".join(swept).replace("'", "")) or "job"
    return train(replace(config, run_dir=str(Path(config.run_dir or sweep_dir, name))))
