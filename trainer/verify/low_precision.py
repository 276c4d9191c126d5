"""Compares a layout in bf16, fp16 or FP8, with its real kernels, against the fp32 reference.

The steps are those of `compare.py`, but fixed bounds would be too tight for one model and too loose
for another. So the reference also runs in the low precision, through plain operations, which
measures the error that rounding alone causes for this model and batch. A correct kernel rounds at
other points, so its error is another sample of about that size. The layout may therefore be
`MARGIN` times as far from fp32. docs/layouts.md lists the bounds.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from meshmoe.models.moe.top_k import TIE
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import Run
from meshmoe.trainer.metrics.tally import Tally
from meshmoe.trainer.parallel.fsdp.units import DTYPES
from meshmoe.trainer.parallel.world import broadcast_object
from meshmoe.trainer.verify.compare import STEPS, global_batches, replayed_choices
from meshmoe.trainer.verify.precision import low_precision_name
from meshmoe.trainer.verify.reference import Reference, ReferenceStep
from meshmoe.trainer.verify.report import LOSS_BOUND, TENSOR_RTOL, Finding, Report
from meshmoe.trainer.verify.rounding import ForwardRounding, RoundedReference
from meshmoe.trainer.verify.tensors import (
    max_over_ranks,
    sync_buffers,
    sync_gradients,
    sync_optimizer_state,
    sync_weights,
)

MARGIN = 3.0
_SMALL_TENSOR = 8  # the number of elements at which the margin doubles


class _References(NamedTuple):
    """Rank 0's reference model, run in fp32 and in low precision."""

    fp32: Reference
    rounded: RoundedReference


def compare_in_low_precision(job: Job, device: torch.device) -> Report:
    """Build the job's run and compare it with the reference. Every rank gets the same report."""
    return compare_run_in_low_precision(build(job, device))


def compare_run_in_low_precision(run: Run) -> Report:
    """Compare the first steps of a newly built run with the reference. This is a collective."""
    job, references = run.job, None
    if dist.get_rank() == 0:
        reference = Reference(
            job.config, run.loader.device, DTYPES[job.precision], job.teacher, job.trains_on_images
        )
        references = _References(
            reference, RoundedReference(reference.model, job, reference.frozen)
        )
    report = Report(precision=low_precision_name(job))
    for step in range(1, min(STEPS, job.steps) + 1):
        report.findings += _compare_step(run, references, step)
    return report


def _compare_step(run: Run, references: _References | None, step: int) -> Iterator[Finding]:
    reference = references.fp32 if references else None
    if references:
        references.rounded.round_weights()
    sync_weights(run, reference, step)  # only to copy: the reference's have just been rounded

    batches, expected, forward_errors = [], None, None
    if references:
        batches = global_batches(run, step)
        expected = references.fp32.backward(batches)
        (choices,), _ = replayed_choices(run, expected, batches[:1])
        forward_errors = references.rounded.forward_errors(batches[0], choices)
        if references.fp32.frozen is not None:
            _, (choices,) = replayed_choices(run, expected, batches[:1])
            forward_errors = references.rounded.with_frozen_errors(forward_errors, batches, choices)
    expected, forward_errors = broadcast_object((expected, forward_errors))
    assert isinstance(expected, ReferenceStep) and isinstance(forward_errors, ForwardRounding)

    tally, grad_errors = _backward(run, references, step, expected, batches)
    # A routing gap is between two scores, or between two groups that each sum two scores.
    scores = 4 if run.job.config.model.moe.router.num_groups > 1 else 2
    bound = TIE + MARGIN * scores * forward_errors.router_scores
    yield Finding("routing scores", step, max_over_ranks(tally.replay_gap), bound)
    # With more rounding error than this, the bounds are so wide that a zero gradient would pass.
    total_error = math.hypot(*grad_errors.values())
    yield Finding("rounding alone", step, total_error, expected.grad_norm / MARGIN)
    extra_bounds = broadcast_object(
        _gradient_bounds(run.job, reference, grad_errors) if reference else None
    )
    yield from sync_gradients(run, reference, step, extra_bounds)

    outcome = run.stepper.update(tally, run.lr(step)).wait()
    for name, value in expected.losses.items():
        if name in ("loss", "mtp_loss"):
            bound = LOSS_BOUND + MARGIN * forward_errors.loss
        else:
            bound = (LOSS_BOUND + MARGIN * forward_errors.router_logits) * max(1, value)
        yield Finding(name, step, abs(getattr(outcome.totals, name) - value), bound)
    norm = expected.grad_norm
    yield Finding("grad_norm", step, abs(outcome.grad_norm - norm), TENSOR_RTOL * norm)

    # Only Muon's update is computed in low precision.
    muon_errors = reference.update(run.lr(step), expected) if reference else {}
    extra_bounds = {name: MARGIN * error for name, error in muon_errors.items()}
    for (name, role), bound in reference.storage.bounds.items() if reference else ():
        if role == "weight":
            extra_bounds[name] = extra_bounds.get(name, 0.0) + bound
    yield from sync_weights(run, reference, step, broadcast_object(extra_bounds))
    yield from sync_optimizer_state(run, reference, step)
    # A user's buffers may follow the rounding, by an unknown amount, so they are only copied.
    buffers = sync_buffers(run, reference, step)
    yield from (finding for finding in buffers if finding.quantity == "router bias")


def _gradient_bounds(job: Job, reference: Reference, errors: dict[str, float]) -> dict[str, float]:
    """Return what rounding adds to each gradient's bound, given the reference's `errors`."""
    unit_roundoff = torch.finfo(DTYPES[job.lowest_precision]).eps / 2
    bounds = {}
    for name, grad in reference.gradients().items():
        # A small tensor's error is a small sample, and may be low by chance. So allow at least one
        # rounding of the gradient, and widen the margin as the tensor gets smaller.
        error = max(errors[name], unit_roundoff * float(grad.norm()))
        bounds[name] = MARGIN * error * (1 + _SMALL_TENSOR / grad.numel())
    return bounds


def _backward(
    run: Run,
    references: _References | None,
    step: int,
    expected: ReferenceStep,
    reference_batches: list[Batch],
) -> tuple[Tally, dict[str, float]]:
    """Run forward and backward in low precision on both sides, with the same loss scale.

    On an overflow the scale halves and both run again. Return the layout's sums, and the rounding
    error of each of the reference's gradients.
    """
    stepper, batches = run.stepper, run.batches(step)
    forced = replayed_choices(run, expected, batches)
    reference_forced = replayed_choices(run, expected, reference_batches)
    while True:
        scale, errors = stepper.loss_scale.value.item(), {}
        if references:
            errors = references.rounded.gradient_errors(reference_batches, *reference_forced, scale)
        errors = broadcast_object(errors)
        tally = stepper.backward(batches, *forced, run.images(step))
        if scale <= 1 or (math.isfinite(sum(errors.values())) and _gradients_are_finite(run)):
            return tally, errors
        stepper.model.free_sharded_gradients()
        stepper.loss_scale.value.div_(2)


def _gradients_are_finite(run: Run) -> bool:
    """Return whether the layout's gradients are finite on all ranks."""
    finite_here = all(shard.grad.isfinite().all() for shard in run.stepper.model.trained)
    finite = torch.tensor(int(finite_here), device=run.loader.device)
    dist.all_reduce(finite, dist.ReduceOp.MIN)
    return bool(finite)
