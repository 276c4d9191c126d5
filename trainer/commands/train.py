"""`meshmoe train`"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from launch.torchrun import rank_from_environment
from trainer.commands.compose.app import App
from trainer.commands.preflight import least_world_size, local_ranks, prepare_job
from trainer.commands.ranks import expect_ranks, run_on_ranks
from trainer.config.run import RunConfig
from trainer.metrics.folder import require_free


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
        require_free(config.run_dir)
    return run_on_ranks(partial(train_rank, job), job)


def _sweep_job(config: RunConfig, sweep_dir: str, swept: list[str]) -> float | None:
    name = re.sub(r"[^\w.,=+-]+", "_", ",".join(swept).replace("'", "")) or "job"
    return train(replace(config, run_dir=str(Path(config.run_dir or sweep_dir, name))))
