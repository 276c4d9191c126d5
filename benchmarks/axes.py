"""What each axis leaves on the fullest rank, as a share of what one process holds.

python -m benchmarks.axes [overrides]
"""

import argparse
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from torch import Tensor

from benchmarks.recompute import NewMemory
from launch.rank import Rank
from trainer.build import build
from trainer.commands.compose.app import App
from trainer.commands.preflight import prepare_job
from trainer.commands.ranks import run_on_ranks
from trainer.config.job import Job
from trainer.loop import train
from trainer.parallel.shards import local
from trainer.parallel.world import joined

Measure = Callable[[Job, torch.device], int]

_LONG = "train.seq_length=4096 train.global_batch_size=1"
# With no FSDP, so that what is saved is the axis's own doing.
_UNSHARDED = "parallel.fully_shard_parallel_size=1"


def saved_bytes(job: Job, device: torch.device) -> int:
    """All that one forward pass makes and still holds as its backward pass begins."""
    run, seen, sizes = build(job, device), NewMemory(), []
    batches = run.batches(1)[:1]

    def measure(loss: Tensor) -> None:
        sizes.append(sum(memory.nbytes() for memory in seen.alive))
        backward(loss)

    backward = Tensor.backward
    with seen, mock.patch.object(Tensor, "backward", measure):
        run.stepper.backward(batches)
    return sizes[0]


def held_bytes(job: Job, device: torch.device) -> int:
    """Parameters, with their padding, and the optimizer's state after a step."""
    run = build(job, device)
    next(train(run))
    weights = (
        local(one) for stage in run.stepper.model.stages for one in stage.module.parameters()
    )
    state = (one for own in run.stepper.optimizer.state.values() for one in own.values())
    return sum(tensor.nbytes for tensor in (*weights, *state))


_ROWS: list[tuple[str, Measure, str, list[str]]] = [
    (
        "saved activations",
        saved_bytes,
        _LONG,
        [
            f"parallel.ring_attention_size=4 {_UNSHARDED}",
            f"parallel.ulysses_parallel_size=4 {_UNSHARDED}",
            "parallel=tp2_ep2_fsdp",
            "parallel=tp2_ep2_fsdp parallel.sequence_parallel=false",
        ],
    ),
    (
        "weights and optimizer state",
        held_bytes,
        "",
        ["parallel=tp2_fsdp", "parallel=tp2_etp2_fsdp", "parallel=pp2_fsdp"],
    ),
]


def _on_the_fullest_rank(measure: Measure, job: Job, rank: Rank) -> int:
    with joined(rank, job.device_type, job.config.parallel.timeout_seconds) as device:
        most = torch.tensor(measure(job, device), device=device)
        torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
        return int(most)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for train.py")
    overrides = parser.parse_args().overrides
    for title, measure, settings, layouts in _ROWS:
        print(title)
        sizes = []
        for layout in ("parallel.world_size=1", *layouts):
            words = [*layout.split(), *settings.split(), "eval.every=0", *overrides]
            job = prepare_job(App("train", words).config())
            sizes.append(run_on_ranks(partial(_on_the_fullest_rank, measure, job), job))
            print(f"{sizes[-1] / 1e6:>9.1f} MB {sizes[-1] / sizes[0]:>6.2f}  {layout}", flush=True)


if __name__ == "__main__":
    main()
