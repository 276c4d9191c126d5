"""One attempt at one run: its last checks, and its ranks from start to end."""

import contextlib
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.data.corpus import Corpus, open_corpus
from meshmoe.trainer.engine.ranks import expect_ranks, supervise
from meshmoe.trainer.metrics import folder as run_folder
from meshmoe.trainer.run.preflight import least_world_size, local_ranks, prepare_job

if TYPE_CHECKING:  # they import torch, which help and most refusals do without
    from meshmoe.trainer.run.driver import Ending
    from meshmoe.trainer.run.resume import Start


def check_and_attempt(config: RunConfig) -> "Ending":
    expect_ranks(least_world_size(config))
    job = prepare_job(config, corpus := open_corpus(config))
    from meshmoe.trainer.engine.memory import require_room

    require_room(job, local_ranks(job))
    if rank_from_environment() is None:  # a launcher's rank 0 looks for itself
        check_folder(job, corpus)
        if config.launch.max_restarts:  # every attempt must find the same folder
            job = job.in_folder(str(run_folder.create(config.run_dir)))
    del corpus  # text is held in memory, and each rank opens its own
    return attempt(job, apart=False)


def attempt(job: Job, *, apart: bool) -> "Ending":
    from meshmoe.trainer.run.driver import train_rank

    ending, relayed = supervise(partial(train_rank, job), job, apart=apart)
    return ending._replace(stop_signal=relayed or ending.stop_signal)


def check_folder(job: Job, corpus: Corpus) -> "Start":
    """All that can be refused without reading the tensors."""
    from meshmoe.trainer.run.resume import find_start, require_run_dir

    require_run_dir(run_dir := job.config.run_dir)
    used = run_dir is not None and Path(run_dir, run_folder.LOCK).exists()
    with run_folder.locked(Path(run_dir or "").absolute()) if used else contextlib.nullcontext():
        return find_start(job, corpus, lambda checkpoint: None)
