"""Measures the bytes that each dispatcher sends, and their overlap with the experts' compute.

python -m benchmarks.dispatch [--trace FOLDER] [overrides]

It profiles one MoE layer's forward and backward pass on rank 0, with torch's profiler.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.profiler import profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

from meshmoe.launch.rank import Rank
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.display import table
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.micro_batch import make_context
from meshmoe.trainer.engine.ranks import run_on_ranks
from meshmoe.trainer.parallel.world import init_distributed
from meshmoe.trainer.run.preflight import prepare_job

PASSES = 10
RECIPE = [
    "model=bench",
    "model.num_layers=1",
    "model.moe.num_experts=64",
    "model.moe.top_k=8",
    "parallel=ep2_fsdp",
    "train.global_batch_size=8",
    "train.seq_length=256",
]


@dataclass(frozen=True)
class Measurement:
    relative_bytes: float  # relative to one copy per (token, expert) pair, out and back
    overlap: dict[str, float]  # by pass: the fraction of transfer time in which the experts compute


class _SentBytes(TorchDispatchMode):
    """Counts the bytes that leave this rank, assuming even splits over a group of `ranks`."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.ranks, self.total = ranks, 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "c10d":
            copies = self.ranks if "allgather" in op.__name__ else 1
            self.total += args[1].nbytes * copies * (self.ranks - 1) / self.ranks
        return op(*args, **(kwargs or {}))


def _overlap(events: Sequence[Any], phase: str) -> float:
    passes = [event.time_range for event in events if event.name == phase]
    spans = [
        (event.name, event.time_range)
        for event in events
        if any(one.start <= event.time_range.start < one.end for one in passes)
    ]
    transfers = [span for name, span in spans if name.startswith(("gloo:", "nccl:"))]
    experts = [
        span for name, span in spans if name.startswith(("_GroupedExperts", "_BlockedExperts"))
    ]
    overlaps = (min(a.end, b.end) - max(a.start, b.start) for a in experts for b in transfers)
    return sum(max(0, time) for time in overlaps) / sum(span.elapsed_us() for span in transfers)


def measure(job: Job, device: torch.device, trace: Path | None = None) -> Measurement:
    """Profile one MoE layer's dispatcher. This is a collective."""
    run = build(job, device)
    model, (batch, *_) = run.stepper.model, run.batches(1)
    layer: Any = model.stages[0].module.layers["0"].moe
    torch.manual_seed(model.meshes.rank)
    x = torch.randn(*batch.tokens.shape, job.config.model.hidden_size).to(device, model.dtype)
    # Gathered beforehand and never reduced, so that only the dispatcher's collectives run.
    with torch.no_grad():
        model.stages[0].module(batch.tokens, make_context(batch, dtype=model.dtype))
    for unit in model.stages[0].units.by_name.values():
        unit.unshard()

    def forward_and_backward() -> None:
        ids, weights = (t.flatten(0, 1) for t in layer.router(x, make_context(batch)))
        tokens = x.flatten(0, 1).requires_grad_()
        with record_function("forward"):
            out = layer.experts.forward(tokens, ids, weights, layer.shared)
        with record_function("backward"):
            out.backward(torch.ones_like(out))

    ranks = job.layout.expert
    with _SentBytes(ranks) as sent:
        forward_and_backward()
    with profile() as profiler:
        for _ in range(PASSES):
            forward_and_backward()
    if trace is not None and model.meshes.rank == 0:
        profiler.export_chrome_trace(str(trace))
    naive_bytes = 4 * x.nbytes * job.config.model.moe.top_k * (ranks - 1) / ranks
    events = profiler.events() or []
    return Measurement(
        sent.total / naive_bytes, {p: _overlap(events, p) for p in ("forward", "backward")}
    )


def _on_rank(job: Job, trace: Path | None, rank: Rank) -> Measurement:
    with init_distributed(rank, job.device_type, job.config.parallel.timeout_seconds) as device:
        return measure(job, device, trace)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for train.py")
    parser.add_argument("--trace", type=Path, help="a folder for a Chrome trace of each")
    args = parser.parse_intermixed_args()
    if args.trace:
        args.trace.mkdir(parents=True, exist_ok=True)
    rows = [["dispatcher", "bytes, of one copy an expert", "overlap forward", "overlap backward"]]
    for name in ("alltoall", "allgather", "mc2"):
        job = prepare_job(App("train", [*RECIPE, f"ep_plan={name}", *args.overrides]).config())
        trace = args.trace and args.trace / f"{name}.json"
        result = run_on_ranks(partial(_on_rank, job, trace), job)
        forward, backward = result.overlap.values()
        rows.append([name, f"{result.relative_bytes:.3f}", f"{forward:.0%}", f"{backward:.0%}"])
    print(*table(rows, "lrrr"), sep="\n")


if __name__ == "__main__":
    main()
