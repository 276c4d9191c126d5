"""Trains a parallel layout and a single-process reference side by side in fp32, and compares them.

Rounding can flip a near-tied routing choice, after which two correct runs drift apart. So the two
are never left to run freely. In each step:

1. The reference, on rank 0, runs forward and backward on the global batch.
2. The layout does the same from the same weights, replaying the reference's expert choices. Its
   routers may prefer other experts only where the scores are nearly tied.
3. The gradients are compared, and the layout takes the reference's.
4. Both optimizers step. The weights and buffers are compared, and the layout takes the reference's.
"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist

from meshmoe.models.moe.top_k import TIE
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import Run
from meshmoe.trainer.engine.micro_batch import Choices
from meshmoe.trainer.parallel.world import broadcast_object
from meshmoe.trainer.verify.reference import Reference, ReferenceStep
from meshmoe.trainer.verify.report import LOSS_BOUND, TENSOR_RTOL, Finding, Report
from meshmoe.trainer.verify.tensors import (
    max_over_ranks,
    sync_buffers,
    sync_gradients,
    sync_optimizer_state,
    sync_weights,
)

STEPS = 3


def with_short_ramp(job: Job) -> Job:
    """Shorten a ramp, so that the compared steps take its least, its largest and the final size."""
    sizes = job.config.train.batch_sizes.distinct[:-1]
    smaller = sorted({*sizes[:1], *sizes[-1:]})[: min(STEPS, job.steps) - 1]
    train = replace(job.config.train, batch_size_ramp=list(enumerate(smaller, 1)))
    return replace(job, config=replace(job.config, train=train))


def compare(job: Job, device: torch.device) -> Report:
    """Build the job's run and compare it with the reference. Every rank gets the same report."""
    return compare_run(build(job, device))


def compare_run(run: Run) -> Report:
    """Compare the first steps of a newly built run with the reference. This is a collective."""
    job, reference = run.job, None
    if dist.get_rank() == 0:
        reference = Reference(
            job.config, run.loader.device, torch.float32, job.teacher, job.trains_on_images
        )
    report = Report(sync_weights(run, reference, step=0))
    for step in range(1, min(STEPS, run.job.steps) + 1):
        report.findings += _compare_step(run, reference, step)
    return report


def global_batches(run: Run, step: int) -> list[Batch]:
    """Return the micro-batches of all data-parallel ranks for this step."""
    return replace(run, loader=replace(run.loader, rank=0, ranks=1)).batches(step)


def replayed_choices(
    run: Run, expected: ReferenceStep, batches: Sequence[Batch]
) -> tuple[list[Choices], list[Choices]]:
    """Return each micro-batch's expert choices in the reference's model, and in its frozen one."""

    def of_batch(choices: Choices, batch: Batch) -> Choices:
        rows = batch.samples.cpu() - expected.first_sample
        return {layer: ids[rows].to(run.loader.device) for layer, ids in choices.items()}

    own = [of_batch(expected.choices, batch) for batch in batches]
    return own, [of_batch(expected.frozen_choices, batch) for batch in batches]


def _compare_step(run: Run, reference: Reference | None, step: int) -> Iterator[Finding]:
    stepper = run.stepper
    expected = broadcast_object(
        reference.backward(global_batches(run, step)) if reference else None
    )
    assert isinstance(expected, ReferenceStep)

    batches = run.batches(step)
    tally = stepper.backward(batches, *replayed_choices(run, expected, batches), run.images(step))
    yield Finding("routing scores", step, max_over_ranks(tally.replay_gap), TIE)
    yield from sync_gradients(run, reference, step)

    outcome = stepper.update(tally, run.lr(step)).wait()
    for name, value in expected.losses.items():
        # The auxiliary losses can be large, and a z-loss of 30 has no fp32 digit at 1e-6.
        bound = LOSS_BOUND if name in ("loss", "mtp_loss") else LOSS_BOUND * max(1, value)
        yield Finding(name, step, abs(getattr(outcome.totals, name) - value), bound)
    yield from _compare_router_metrics(outcome.totals.router_metrics, expected, step)
    norm = expected.grad_norm
    yield Finding("grad_norm", step, abs(outcome.grad_norm - norm), TENSOR_RTOL * norm)

    if reference is not None:
        reference.update(run.lr(step), expected)
    yield from sync_weights(run, reference, step)
    yield from sync_optimizer_state(run, reference, step)
    yield from sync_buffers(run, reference, step)


def _compare_router_metrics(
    actual: Mapping[str, float], expected: ReferenceStep, step: int
) -> Iterator[Finding]:
    """Compare the metrics that a user's router reports, as means over the MoE layers."""
    by_layer = expected.metrics.values()
    names = dict.fromkeys(name for metrics in (actual, *by_layer) for name in metrics)
    for name in names:
        # A metric that one side lacks becomes NaN, which fails.
        mean = statistics.fmean(metrics.get(name, math.nan) for metrics in by_layer)
        difference = abs(actual.get(name, math.nan) - mean)
        yield Finding(f"router/{name}", step, difference, LOSS_BOUND * max(1, abs(mean)))
