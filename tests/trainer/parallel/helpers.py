"""Overrides and per-rank functions that the tests of several parallel axes share."""

from functools import partial
from unittest import mock

import torch
from torch._dynamo.testing import CompileCounterWithBackend

from meshmoe.models.kernels.loss import IGNORED_LABEL
from meshmoe.trainer.config.layout import KEYS
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.evaluate import evaluate
from meshmoe.trainer.engine.loop import train
from meshmoe.trainer.verify.compare import compare, compare_run
from tests.helpers import CPU, small_job

TP, ETP, PP, RING, ULYSSES = (
    KEYS[axis] for axis in ("tensor", "expert_tensor", "pipeline", "ring", "ulysses")
)
EP = "parallel.expert_parallel_size"
EFSDP = "parallel.expert_fully_shard_parallel_size"
FSDP = "parallel.fully_shard_parallel_size"
# Gradient accumulation, with FSDP's collectives once a step or once a micro-batch.
ONCE_A_STEP = "train.micro_batch_size=2"
ACCUMULATE = f"{ONCE_A_STEP} parallel.keep_weights_gathered=false"
REENTRANT = "recompute_plan.use_reentrant=true"
# Auxiliary losses so large that a wrong scale shows in the gradients.
HEAVY_LOSSES = "model.moe.balance_loss_weight=10 model.moe.z_loss_weight=1"
DISPATCHERS = ["alltoall", "allgather", "mc2"]
# Every feature of the MoE layer that has state, randomness or a separate module.
RICH_LAYER = (
    "router=sigmoid_bias model.moe.router.jitter=0.2 model.moe.router.num_groups=4 "
    "model.moe.router.top_groups=2 model.moe.top_k=3 model.moe.num_shared_experts=1 "
    "model.moe.shared_expert_gate=true"
)


def assert_matches_reference(ranks, size, overrides, function=compare):
    """Run `verify`'s fp32 comparison of the small model on `size` ranks."""
    job = small_job(f"parallel.world_size={size}", overrides)
    report = ranks(size, function, job, CPU)[0]
    assert report.passed, "\n".join(report.lines())
    assert max(finding.step for finding in report.findings) == 3


class RaggedLoader(Loader):
    """Sequences with 0, 3 and 100 labelled tokens, and padding after some of them."""

    def training(self, *args):
        batches = []
        for batch in super().training(*args):
            labelled = torch.tensor([0, 3, 100, 0, 0, 0])[batch.samples % 6, None]
            positions = torch.arange(batch.tokens.shape[1])
            labels = batch.labels.where(positions < labelled, IGNORED_LABEL)
            batches.append(batch._replace(labels=labels, token_mask=positions < labelled * 2))
        return batches


def compare_ragged(job, device):
    run = build(job, device)
    run.loader = RaggedLoader(**vars(run.loader))
    return compare_run(run)


def train_and_report(job, evaluating=False):
    """Return each step's losses and expert counts, the final state, and the last evaluation."""
    run, seen, losses = build(job, CPU), [], {}
    model = run.stepper.model
    for result in train(run):
        totals = result.outcome.totals
        seen.append((totals.loss, totals.balance_loss, totals.z_loss, totals.load.counts.tolist()))
        if evaluating:
            losses = evaluate(run.stepper, run.loader, run.corpus, job.config.eval.batches)
    state = [*(shard.weight for shard in model.shards), *model.stages[0].module.buffers()]
    return seen, [tensor.tolist() for tensor in state], losses


def graphs_and_report(job):
    """Count the compiled graphs of a comparison. Only Inductor's slow codegen is skipped."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    with mock.patch.object(torch, "compile", partial(torch.compile, backend=counter)):
        run = build(job, CPU)
    report = compare_run(run)
    evaluate(run.stepper, run.loader, run.corpus, 1)
    # Dynamo may restart tracing a function, which leaves an empty graph behind.
    return sum(len(module.graph.nodes) > 0 for module in counter.graphs), report
