"""Measures the bytes of a parameter and the time of a step, with each way to store the state.

    python -m benchmarks.optimizer_state [OVERRIDE ...]

The bytes are all tensors that the ranks hold between the backward pass and the update, over the
model's parameters. The settings take their steps in turn, so that a slow spell slows them all.
"""

import statistics
import sys
import time
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.precision import STORAGE
from meshmoe.launch.cpu import keep_freed_memory
from meshmoe.launch.rank import Rank
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.display import table
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.ranks import run_on_ranks
from meshmoe.trainer.errors import NoEffectError
from meshmoe.trainer.parallel.world import init_distributed
from meshmoe.trainer.planner.probe.measure import Trial
from meshmoe.trainer.planner.probe.tracer import Tracer
from meshmoe.trainer.run.preflight import prepare_job

_STEPS = 30
_SETTLE_SECONDS = 0.5  # gloo's threads let go of a collective's buffers a little after it ends
_SETTINGS = STORAGE | {"offload": ["optimizer.cpu_offload=1"]}


def bytes_per_parameter(job: Job, device: torch.device) -> tuple[float, float]:
    """Return what all ranks hold before an update, and the most that the update adds to that."""
    with Tracer().watching() as tracer:
        run = build(job, device)
        tally = run.stepper.backward(run.batches(1))
        time.sleep(_SETTLE_SECONDS)
        held = tracer.peak = tracer.held
        run.stepper.update(tally, run.lr(1)).wait()
    sizes = torch.tensor([held, tracer.peak - held], device=device)
    dist.all_reduce(sizes)
    before, added = (sizes / run.stepper.model.meta_model.count_parameters()[0]).tolist()
    return before, added


def _measure(jobs: dict[str, Job], rank: Rank) -> list[tuple[str, ...]]:
    keep_freed_memory()
    first = jobs["fp32"]
    with init_distributed(rank, first.device_type, first.config.parallel.timeout_seconds) as device:
        sizes = {name: bytes_per_parameter(job, device) for name, job in jobs.items()}
        trials = {name: Trial(job, device) for name, job in jobs.items()}
        rounds = [{name: trial.step() for name, trial in trials.items()} for _ in range(_STEPS)]
    return [
        (
            name,
            *(f"{size:.2f}" for size in sizes[name]),
            f"{statistics.median(one[name] for one in rounds) * 1e3:.0f}",
            f"{statistics.median(one[name] / one['fp32'] for one in rounds) - 1:+.1%}",
        )
        for name in jobs
    ]


def main() -> None:
    jobs = {}
    for name, overrides in _SETTINGS.items():
        try:
            config = App("train", ["precision=bf16", *sys.argv[1:], *overrides]).config()
            jobs[name] = prepare_job(config)
        except NoEffectError as error:
            print(f"{name} is left out: {error}")
    rows = run_on_ranks(partial(_measure, jobs), jobs["fp32"])
    heading = "setting", "bytes a parameter", "more in the update", "ms a step", "over fp32"
    print("\n".join(table([heading, *rows], "lrrrr")))


if __name__ == "__main__":
    main()
