"""Plans as `meshmoe plan` does, and times layouts side by side."""

import gc
from collections.abc import Sequence
from functools import partial

from meshmoe.launch.cpu import keep_freed_memory
from meshmoe.launch.rank import Rank
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.engine.ranks import run_on_ranks
from meshmoe.trainer.parallel.world import init_distributed
from meshmoe.trainer.planner.probe.cluster import machine_for
from meshmoe.trainer.planner.probe.images import sample_images
from meshmoe.trainer.planner.probe.measure import Measured, Trial
from meshmoe.trainer.planner.probe.profiler import Profiler, typical_document_length
from meshmoe.trainer.planner.probe.validate import job_of
from meshmoe.trainer.planner.search.best_first import Estimate, Search
from meshmoe.trainer.planner.search.vision import make_search
from meshmoe.trainer.run.preflight import with_vocabulary

_AT_ONCE = 24


def search_for(*settings: str) -> Search:
    config = App("plan", " ".join(settings).split()).config()
    corpus = open_corpus(config) if config.model.vision else None
    config = with_vocabulary(config, corpus) if corpus else config
    machine, length = machine_for(config), typical_document_length(config, corpus)
    profile = Profiler(config, machine, length, images=sample_images(config, corpus))
    return make_search(config, machine, profile)


def _in_turn(jobs: Sequence[Job], steps: int, warm_up: int, rank: Rank) -> list[Measured]:
    keep_freed_memory()
    with init_distributed(rank, "cpu", 600) as device:
        trials = [Trial(job, device, warm_up) for job in jobs]
        gc.freeze()  # or a collection would walk through all of them
        for _ in range(steps):
            for trial in trials:
                trial.step()
        return [trial.result() for trial in trials]


def measure_in_turn(estimates: Sequence[Estimate], steps: int, warm_up: int = 2) -> list[Measured]:
    """Time layouts of one world size. They take steps in turn, so drift affects all equally."""
    jobs = list(map(job_of, estimates))
    return run_on_ranks(partial(_in_turn, jobs, steps, warm_up), jobs[0], isolated=True)


def measure_beside(
    reference: Estimate, estimates: Sequence[Estimate], steps: int
) -> list[Measured]:
    """Time layouts in groups. Each speed is relative to the reference's in the same group."""
    results = []
    for first in range(0, len(estimates), _AT_ONCE):
        one, *others, other = measure_in_turn(
            [reference, *estimates[first:][:_AT_ONCE], reference], steps, warm_up=1
        )
        speed = (one.tokens_per_second + other.tokens_per_second) / 2
        results += [m._replace(tokens_per_second=m.tokens_per_second / speed) for m in others]
    return results
