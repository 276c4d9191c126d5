"""Predicted peak tensor memory against real CPU runs of drawn layouts, with real routing.

python -m benchmarks.planner.memory [--seed 0]
"""

import argparse
import itertools
import random
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.planner.models import MODELS
from benchmarks.planner.trials import measure_in_turn, search_for
from meshmoe.trainer.planner.report import describe_layout
from meshmoe.trainer.planner.search.best_first import Estimate
from meshmoe.trainer.planner.search.choice import Choice

BOUND = 0.1
_BATCH = "train.global_batch_size=8 train.seq_length=256"
_AXES = "pipeline", "tensor", "ulysses", "ring", "expert", "expert_tensor", "expert_replicate"


def draw(rng: random.Random, model: str, axis: str) -> Estimate:
    """Draw a layout that uses `axis`.

    Half of the choices take the first option, or few layouts would have a data-parallel axis.
    """
    precision = rng.choice(["fp32"] * 5 + ["bf16"])
    ranks = rng.choice([2, 4, 4, 8])
    search = search_for(model, _BATCH, f"parallel.world_size={ranks} precision={precision}")
    while True:
        chosen: tuple[Any, ...] = ()
        while len(chosen) < len(Choice._fields) and (options := search.space.options(chosen)):
            chosen += (rng.choice([options[0], rng.choice(options)]),)
        if len(chosen) == len(Choice._fields):
            estimate = search.estimate(Choice(*chosen))
            if estimate.setting.layout.size(axis) > 1:
                return estimate


def errors(seed: int) -> Iterator[float]:
    """Print and yield the relative error of a drawn layout for each model and axis."""
    rng = random.Random(seed)
    for name, axis in itertools.product(MODELS, _AXES):
        estimate = draw(rng, MODELS[name], axis)
        ours, real = estimate.memory.peak, measure_in_turn([estimate], steps=1)[0].peak_memory_bytes
        sizes = f"{ours / 1e6:6.1f} MB predicted, {real / 1e6:6.1f} measured"
        words = f"{name}, {estimate.setting.workload.machine.precision}"
        print(
            f"{ours / real - 1:+6.1%} {sizes}: {words}, {describe_layout(estimate.setting)}",
            flush=True,
        )
        yield ours / real - 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    found = list(errors(parser.parse_args().seed))
    print(f"{len(found)} layouts: from {min(found):+.1%} to {max(found):+.1%}")
    return int(max(map(abs, found)) > BOUND)


if __name__ == "__main__":
    sys.exit(main())
