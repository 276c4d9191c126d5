"""Runs a config: checks it, starts its ranks, and restarts them after a failure if it may."""

import contextlib
import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from meshmoe.launch import stop
from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.rank import RankFailure
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.data.corpus import Corpus, open_corpus
from meshmoe.trainer.engine.ranks import (
    local_ranks,
    preload_for_ranks,
    run_on_ranks,
    starts_processes,
    with_main_classes,
)
from meshmoe.trainer.files import lease_folder, lock_folder
from meshmoe.trainer.lease import LOCK
from meshmoe.trainer.metrics import folder as run_folder
from meshmoe.trainer.run.preflight import prepare_job
from meshmoe.trainer.run.world_size import local_world_size, min_world_size
from meshmoe.trainer.stores import absolute

# Modules that import torch are imported late here, so that help and most refusals are instant.
if TYPE_CHECKING:
    from meshmoe.trainer.run.driver import RunResult
    from meshmoe.trainer.run.resume import Start

logger = logging.getLogger(__name__)


def check_and_train(config: RunConfig) -> "RunResult":
    """Refuse whatever can be refused before any rank starts, and then train."""
    preload_for_ranks(min_world_size(config))
    corpus = open_corpus(config)
    job = prepare_job(config, corpus)
    from meshmoe.trainer.engine.out_of_memory import require_host_memory

    require_host_memory(job, local_world_size(job))
    if rank_from_environment() is None:  # under a launcher, rank 0 checks the folder later
        check_folder(job, corpus)
        if config.launch.max_restarts:  # every attempt must find the same folder
            job = job.in_folder(str(run_folder.create(config.run_dir)))
    del corpus  # text is held in memory, and each rank opens the data again
    return supervise(job, isolated=False)


def check_folder(job: Job, corpus: Corpus) -> "Start":
    """Find where the run would start, and refuse a folder that is in use or cannot be resumed.

    It reads no tensors, so the ranks may still find that a checkpoint is damaged.
    """
    from meshmoe.trainer.run.resume import find_start, require_run_dir

    run_dir = job.config.run_dir
    require_run_dir(run_dir)
    with contextlib.ExitStack() as stack:
        if run_dir is not None and ((folder := absolute(run_dir)) / LOCK).exists():
            lock = lock_folder(folder) if isinstance(folder, Path) else lease_folder(folder)
            stack.enter_context(lock)
        return find_start(job, corpus, lambda checkpoint: None)


def supervise(job: Job, *, isolated: bool) -> "RunResult":
    """Train a checked job on its ranks, with up to `launch.max_restarts` restarts.

    Restarted ranks resume from the newest checkpoint. Stop signals that this process receives are
    passed on to the ranks. With `isolated`, even a single rank runs in a new process.
    """
    from meshmoe.trainer.run.driver import train_rank

    world_size, max_restarts = job.world_size, job.config.launch.max_restarts
    if not starts_processes(world_size, isolated or max_restarts > 0):
        return run_on_ranks(partial(train_rank, job), job)
    target = with_main_classes(partial(train_rank, job), job)
    ranks, restarts = local_ranks(world_size, job.device_type), 0
    with stop.listening(show_hint=True, relay=ranks.relay) as request:
        while True:
            try:
                result = ranks.run(target)[0]
            except RankFailure as failure:
                if failure.permanent or request.number or restarts == max_restarts:
                    raise
                restarts += 1
                again = f"Starting the ranks again: restart {restarts} of {max_restarts}."
                logger.warning("%s\n%s", failure, again)
            else:
                return result._replace(stop_signal=request.number or result.stop_signal)
