"""Measures overlapped micro-batches, the hierarchical dispatcher and redundant experts.

python -m benchmarks.expert_parallel [--rounds 5] [--megabits 600] [overlap] [nodes] [replicas]

The ranks are on two nodes (see two_nodes.py). The settings take their steps in turn, in the same
processes, and a ratio is the median of the rounds' ratios.
"""

import argparse
import contextlib
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.rows import make_job
from benchmarks.runs import RunFailed
from benchmarks.two_nodes import bytes_on_the_link, limit_rate, run_on_two_nodes
from meshmoe.launch.launcher import rank_from_environment
from meshmoe.models.moe.backends import Matrices, Routing, fused
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.parallel.expert.apply import build_dispatcher
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.world import init_distributed

CPU = torch.device("cpu")
_BASE = "device=cpu precision=fp32 model=bench train.seq_length=256 eval.every=0"
_OVERLAP = (
    f"{_BASE} parallel=ep2_fsdp router=balanced model.hidden_size=256 model.vocab_size=256 "
    "model.moe.num_experts=2 model.moe.top_k=2 train.global_batch_size=64 train.micro_batch_size=2"
)
_REPLICAS = (
    f"{_BASE} parallel=ep2_fsdp model.moe.num_experts=8 model.moe.top_k=2 "
    "model.moe.ffn_hidden_size=896 model.num_layers=1 model.vocab_size=2048 "
    "train.global_batch_size=16"
)
_NODES = f"{_BASE} parallel=ep8_fsdp model.moe.num_experts=64 model.moe.top_k=8"
_UNLIMITED = 100_000  # Mbit/s

Figures = dict[str, float]


def _choices(tokens: int, popularity: Tensor, top_k: int) -> Tensor:
    """Draw each token's experts without replacement, in proportion to their `popularity`."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.multinomial(popularity.expand(tokens, -1), top_k, generator=generator)


def _stepper(overrides: str) -> Callable[[Tensor | None], None]:
    """Return a function that takes a step, with forced routing if it is given a popularity."""
    run = build(make_job(overrides.split()), CPU)
    batches, model = run.batches(1), run.job.config.model

    def step(popularity: Tensor | None) -> None:
        forced = None
        if popularity is not None:
            shape = batches[0].tokens.shape
            ids = _choices(shape.numel(), popularity, model.moe.top_k).view(*shape, -1)
            forced = [dict.fromkeys(model.moe_layers, ids)] * len(batches)
        run.stepper.update(run.stepper.backward(batches, forced), 0.0).wait()

    return step


def _in_turn(steps: Mapping[str, Callable[[], None]], rounds: int) -> dict[str, Tensor]:
    """Time each step in each round, after one for warm-up. The order turns round each time."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(rounds + 1):
        for name in list(steps)[:: (-1) ** number]:
            dist.barrier()
            start = time.perf_counter()
            steps[name]()
            seconds[name].append(time.perf_counter() - start)
    return {name: torch.tensor(times[1:]) for name, times in seconds.items()}


def _median(values: Tensor) -> float:
    return statistics.median(values.tolist())


@contextlib.contextmanager
def _timing_waits(seconds: list[float]) -> Iterator[None]:
    """Append the time for which the dispatcher waits: for its rows, and for its counts."""

    def timed(function: Callable[..., Any], *args: Any) -> Any:
        start = time.perf_counter()
        result = function(*args)
        seconds[-1] += time.perf_counter() - start
        return result

    def all_to_all(*args: Any, **options: Any) -> Any:
        work = timed(partial(launch, *args, **options))
        return work and SimpleNamespace(wait=partial(timed, work.wait))

    launch = dist.all_to_all_single
    seconds.append(0)
    with mock.patch.object(dist, "all_to_all_single", all_to_all):
        yield


def overlap(args: argparse.Namespace) -> Figures:
    """What is hidden is the time that the ranks no longer spend waiting for an all_to_all."""
    plain, paired = (
        _stepper(f"{_OVERLAP} ep_plan.overlap_microbatches={on}") for on in (False, True)
    )
    waits: dict[str, list[float]] = defaultdict(list)

    def take(name: str, megabits: float, step: Callable[[None], None]) -> None:
        limit_rate(megabits)
        with _timing_waits(waits[name]):
            step(None)

    steps = {
        f"{name}, {link} link": partial(take, f"{name}, {link} link", megabits, step)
        for link, megabits in (("slow", args.megabits), ("unlimited", _UNLIMITED))
        for name, step in (("plain", plain), ("overlapped", paired))
    }
    slow, slow_with, fast, fast_with = _in_turn(steps, args.rounds).values()
    waited = torch.tensor([waits[name][1:] for name in steps]) / dist.get_world_size()
    dist.all_reduce(waited)
    return {
        "seconds a plain step": _median(slow),
        "of that, waiting for all_to_all": _median(waited[0] / slow),
        "of that, hidden by overlap": _median(1 - waited[1] / waited[0]),
        "speed from overlap": _median(slow / slow_with),
        "the same without the rate limit": _median(fast / fast_with),
    }


def replicas(args: argparse.Namespace) -> Figures:
    """The skew gives the first rank's experts three quarters of the pairs."""
    plain, replicated = (_stepper(f"{_REPLICAS} ep_plan.redundant_experts={n}") for n in (0, 2))
    loads = {"skewed": torch.tensor([3.25] * 4 + [1.0] * 4), "balanced": torch.ones(8)}
    steps = {
        f"{name}, {load}": partial(step, popularity)
        for load, popularity in loads.items()
        for name, step in (("plain", plain), ("replicas", replicated))
    }
    skewed, skewed_with, balanced, balanced_with = _in_turn(steps, 4 * args.rounds).values()
    on_first = _choices(1 << 14, loads["skewed"], 2) < 4
    return {
        "pairs on the first rank, skewed": float(on_first.float().mean()),
        "the experts' share of a balanced step": 2 * (_median(skewed / balanced) - 1),
        "speed from replicas, skewed": _median(skewed / skewed_with),
        "time with replicas, balanced": _median(balanced_with / balanced),
    }


def _one_layer(overrides: str, popularity: Tensor) -> tuple[int, float]:
    """Run a dispatcher forward and backward. Return the link's bytes, and the ranks' imbalance."""
    job = make_job(f"{_NODES} {overrides}".split())
    dispatcher = build_dispatcher(job.config, Meshes(job.layout, CPU, None))
    ids, hidden, pairs = _choices(2048, popularity, 8), job.config.model.hidden_size, torch.zeros(1)
    shapes = (len(ids), hidden), ids.shape, (8, 2, 16, hidden), (8, hidden, 16)
    tokens, weights, w_in, w_out = (torch.randn(shape, requires_grad=True) for shape in shapes)

    def counting(rows: Tensor, routing: Routing, matrices: Matrices) -> Tensor:
        pairs.add_((routing.expert_ids >= 0).sum())
        return fused(rows, routing, matrices)

    dist.barrier()
    before = bytes_on_the_link()
    dist.barrier()
    routing, matrices = Routing(ids, weights, ids.numel()), Matrices(w_in, w_out, "silu")
    dispatcher(tokens, routing, matrices, counting, None).sum().backward()
    dist.all_reduce(pairs, dist.ReduceOp.MAX)
    return bytes_on_the_link() - before, float(pairs) / ids.numel()


def nodes(args: argparse.Namespace) -> Figures:
    """On 2 x 4 ranks, with top-8 of 64. Under the skew, expert n's popularity is 1 / (n + 4)."""
    even, skewed = torch.ones(64), 1 / (torch.arange(64) + 4)
    flat, two_level = (
        _one_layer(f"ep_plan={n} ep_plan.redundant_experts=0", even)[0]
        for n in ("alltoall", "hierarchical")
    )
    without, with_two = (_one_layer(f"ep_plan.redundant_experts={n}", skewed)[1] for n in (0, 2))
    return {
        "alltoall between nodes, MB": flat / 1e6,
        "hierarchical, over that": two_level / flat,
        "busiest rank over the mean": without,
        "the same with 2 slots": with_two,
    }


PARTS: dict[str, tuple[int, Callable[[Any], Figures]]] = {  # with the ranks on each node
    "overlap": (1, overlap),
    "nodes": (4, nodes),
    "replicas": (1, replicas),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"of {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--megabits", type=float, default=600, help="a second, on the slow link")
    args = parser.parse_intermixed_args()
    if set(args.parts) - set(PARTS) or args.rounds < 1:
        parser.error(f"the parts are {', '.join(PARTS)}, and --rounds must be at least 1")
    if (rank := rank_from_environment()) is not None:
        with init_distributed(rank, "cpu", 600):
            figures = PARTS[args.parts[0]][1](args)
        if rank.index == 0:
            print(json.dumps(figures))
        return
    for part in args.parts:
        options = f"--rounds={args.rounds}", f"--megabits={args.megabits}"
        try:
            figures = run_on_two_nodes(PARTS[part][0], "benchmarks.expert_parallel", part, *options)
        except RunFailed as error:
            sys.exit(f"error: {error}")
        print(
            part,
            *(f"  {value:8.3f}  {name}" for name, value in figures.items()),
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
