"""Measures the memory of the fullest rank under each parallel axis, relative to one process.

python -m benchmarks.axes [overrides]
"""

import argparse
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from torch import Tensor

from benchmarks.recompute import NewMemory
from meshmoe.launch.rank import Rank
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.display import table
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import train
from meshmoe.trainer.engine.ranks import run_on_ranks
from meshmoe.trainer.parallel.placement import local
from meshmoe.trainer.parallel.world import init_distributed
from meshmoe.trainer.run.preflight import prepare_job

Measure = Callable[[Job, torch.device], int]

_LONG, _SHORT = 4096, 64
_FEW = f"train.global_batch_size=2 train.seq_length={_SHORT}"
_LAYOUTS = [
    "parallel.world_size=1",
    "parallel.ring_attention_size=4",
    "parallel.ulysses_parallel_size=4",
    "parallel=tp2_fsdp",
    "parallel=tp2_fsdp parallel.sequence_parallel=false",
]


def saved_bytes(job: Job, device: torch.device) -> int:
    """Return the bytes that one forward pass allocates and still holds when backward begins."""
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
    """Return the bytes of the local parameters, with padding, and of the optimizer state."""
    run = build(job, device)
    next(train(run))
    weights = (
        local(one) for stage in run.stepper.model.stages for one in stage.module.parameters()
    )
    stored = (one for entries in run.stepper.optimizer.state.values() for one in entries.values())
    state = (tensor for one in stored for tensor in one.tensors)
    return sum(tensor.nbytes for tensor in (*weights, *state))


def _on_the_fullest_rank(measure: Measure, job: Job, rank: Rank) -> int:
    with init_distributed(rank, job.device_type, job.config.parallel.timeout_seconds) as device:
        largest = torch.tensor(measure(job, device), device=device)
        torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX)
        return int(largest)


def _measured(measure: Measure, settings: str, overrides: list[str]) -> int:
    job = prepare_job(App("train", [*settings.split(), "eval.every=0", *overrides]).config())
    return run_on_ranks(partial(_on_the_fullest_rank, measure, job), job)


def _cell(size: int, baseline: int) -> str:
    return f"{size / 1e6:.1f} MB ({size / baseline:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for train.py")
    overrides = parser.parse_args().overrides
    rows = [["activations", "all that is saved", "weights and state", "layout"]]
    baseline: tuple[int, ...] = ()
    for layout in _LAYOUTS:
        long, short = (
            _measured(
                saved_bytes, f"{layout} train.global_batch_size=1 train.seq_length={n}", overrides
            )
            for n in (_LONG, _SHORT)
        )
        # Gathered weights and the head's gradient are there too, whatever the length.
        activations = (long - short) * _LONG // (_LONG - _SHORT)
        sizes = activations, long, _measured(held_bytes, f"{layout} {_FEW}", overrides)
        baseline = baseline or sizes
        rows.append([*map(_cell, sizes, baseline), layout])
    held = _measured(held_bytes, f"parallel=pp2_fsdp {_FEW}", overrides)
    rows.append(["", "", _cell(held, baseline[2]), "parallel=pp2_fsdp"])
    print(*table(rows, "rrrl"), sep="\n")


if __name__ == "__main__":
    main()
