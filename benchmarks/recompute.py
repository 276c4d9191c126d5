"""Measures what each recompute plan saves for the backward pass, and its speed, on 16 layers.

python -m benchmarks.recompute [--rounds N] [overrides]
"""

import argparse
import contextlib
import statistics
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.runs import run_ours
from meshmoe.launch.rank import Rank
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.display import table
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.parallel.recompute import offload
from meshmoe.trainer.parallel.world import init_distributed
from meshmoe.trainer.run.preflight import prepare_job

RECIPE = (
    "model=bench model.num_layers=16 parallel.world_size=1 train.global_batch_size=8 "
    "train.seq_length=256 train.steps=5 train.log_every=1 optimizer.lr=3e-4 eval.every=0"
)
PLANS = [
    "recompute_plan=none",
    "recompute_plan=selective",
    "recompute_plan=offload",
    "recompute_plan=full recompute_plan.method=block recompute_plan.num_layers=8",
    "recompute_plan=full",
    "recompute_plan=full recompute_plan.num_layers=4",
]


class NewMemory(TorchDispatchMode):
    """Tracks each storage that an operator allocates, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs or {}))
        given, made = (
            {t.untyped_storage() for t in tree_leaves(tree) if type(t) in _PLAIN}
            for tree in ((args, kwargs), out)
        )
        self.alive.update(made - given)
        return out


_PLAIN = torch.Tensor, torch.nn.Parameter


@contextlib.contextmanager
def _recording_host_copies(recorded: list[torch.UntypedStorage]) -> Iterator[None]:
    copy = offload.CopyStream.copy

    def recording(*args: Any) -> Any:
        target, event = copy(*args)
        recorded.append(target.untyped_storage())
        return target, event

    with mock.patch.object(offload.CopyStream, "copy", recording):
        yield


def kept_bytes(job: Job, device: torch.device) -> tuple[int, int]:
    """Return the bytes that the layers' forward pass saves on the device, and on the host."""
    run, seen = build(job, device), NewMemory()
    model, offloaded, sizes = run.stepper.model.stages[0].module, [], []  # type: ignore[var-annotated]
    run_blocks = model.run_blocks

    def watched(*args: Any) -> torch.Tensor:
        with seen, _recording_host_copies(offloaded):
            out = run_blocks(*args)
        sizes.extend(sum(memory.nbytes() for memory in some) for some in (seen.alive, offloaded))
        return out

    model.run_blocks = watched
    run.stepper.backward(run.batches(1)[:1])
    return sizes[0] - sizes[1], sizes[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for train.py")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each plan, in turn")
    args = parser.parse_intermixed_args()
    commands = {plan: [*RECIPE.split(), *plan.split(), *args.overrides] for plan in PLANS}
    rounds = [{p: run_ours(words) for p, words in commands.items()} for _ in range(args.rounds)]
    lines = [["kept MB", "on host", "peak GB", "tokens/s", "lowest", "highest", "plan"]]
    for plan, words in commands.items():
        job = prepare_job(App("train", words).config())
        with init_distributed(
            Rank(), job.device_type, job.config.parallel.timeout_seconds
        ) as device:
            kept, on_host = kept_bytes(job, device)
        runs = [one[plan][1:] for one in rounds]
        speeds = [statistics.median(row["tokens_per_second"] for row in rows) for rows in runs]
        peak = max(rows[-1]["peak_memory_bytes"] for rows in runs)
        sizes = f"{kept / 1e6:.0f}", f"{on_host / 1e6:.0f}", f"{peak / 1e9:.2f}"
        rates = statistics.median(speeds), min(speeds), max(speeds)
        lines.append([*sizes, *(f"{rate:,.0f}" for rate in rates), plan])
    print(*table(lines, "rrrrrrl"), sep="\n")


if __name__ == "__main__":
    main()
