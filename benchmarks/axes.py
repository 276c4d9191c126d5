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
from meshmoe.launch.rank import Rank
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import train
from meshmoe.trainer.engine.ranks import run_on_ranks
from meshmoe.trainer.parallel.shards import local
from meshmoe.trainer.parallel.world import joined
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


def _on_the_fullest_rank(measure: Measure, job: Job, rank: Rank) -> int:
    with joined(rank, job.device_type, job.config.parallel.timeout_seconds) as device:
        most = torch.tensor(measure(job, device), device=device)
        torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
        return int(most)


def _measured(measure: Measure, settings: str, overrides: list[str]) -> int:
    job = prepare_job(App("train", [*settings.split(), "eval.every=0", *overrides]).config())
    return run_on_ranks(partial(_on_the_fullest_rank, measure, job), job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for train.py")
    overrides = parser.parse_args().overrides
    print(f"{'activations':>18}{'all that is saved':>20}{'weights and state':>20}")
    alone: tuple[int, ...] = ()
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
        alone = alone or sizes
        cells = (
            f"{n / 1e6:>10.1f} MB {n / one:>5.2f}" for n, one in zip(sizes, alone, strict=True)
        )
        print(*cells, "", layout, flush=True)
    held = _measured(held_bytes, f"parallel=pp2_fsdp {_FEW}", overrides)
    print(f"{held / 1e6:>50.1f} MB {held / alone[2]:>5.2f}  parallel=pp2_fsdp")


if __name__ == "__main__":
    main()
