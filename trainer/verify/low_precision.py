"""Steps a layout in its own precision and kernels, beside the fp32 reference.

A correct run differs from fp32 by rounding alone. The reference measures how much that is, by
running in the same precision itself, and the layout may be `MARGIN` times as far from fp32.
docs/layouts.md has the derivation.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from meshmoe.models.moe.choice import TIE
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import Run
from meshmoe.trainer.metrics.tally import Tally
from meshmoe.trainer.parallel.fsdp.units import DTYPES
from meshmoe.trainer.parallel.world import from_first_rank
from meshmoe.trainer.verify.compare import STEPS, adopt, compare_biases, replayed, whole_batches
from meshmoe.trainer.verify.reference import Reference, ReferenceStep
from meshmoe.trainer.verify.report import LOSS_BOUND, OWN_NORM_SHARE, Finding, Report
from meshmoe.trainer.verify.rounding import ForwardRounding, RoundedReference

MARGIN = 3.0
_SMALL_SAMPLE = 8  # elements, at which the margin doubles


class _Pair(NamedTuple):
    """Rank 0's reference, in its two precisions."""

    exact: Reference
    rounded: RoundedReference


def compare_in_low_precision(job: Job, device: torch.device) -> Report:
    """A collective. Every rank gets the same report."""
    return compare_run_in_low_precision(build(job, device))


def compare_run_in_low_precision(run: Run) -> Report:
    job, pair = run.job, None
    if dist.get_rank() == 0:
        reference = Reference(job.config, run.loader.device, DTYPES[job.precision])
        pair = _Pair(reference, RoundedReference(reference.model, job))
    report = Report(precision=job.lowest_precision)
    for step in range(1, min(STEPS, job.steps) + 1):
        report.findings += _compare_step(run, pair, step)
    return report


def _compare_step(run: Run, pair: _Pair | None, step: int) -> Iterator[Finding]:
    if pair:
        pair.rounded.round_weights()
    adopt(run, "weights", step, pair.exact.weights() if pair else {})
    batches = whole_batches(run, step) if pair else []
    expected = from_first_rank(pair.exact.backward(batches) if pair else None)
    assert isinstance(expected, ReferenceStep)
    forward = from_first_rank(
        pair.rounded.forward_errors(batches[0], replayed(run, expected, batches[0]))
        if pair
        else None
    )
    assert isinstance(forward, ForwardRounding)

    tally, errors = _backward(run, pair, step, expected, batches)
    dist.all_reduce(tally.replay_gap, dist.ReduceOp.MAX)
    # A gap is between two scores, or two groups' sums of two.
    terms = 4 if run.job.config.model.moe.router.num_groups > 1 else 2
    bound = TIE + MARGIN * terms * forward.router_scores
    yield Finding("routing scores", step, tally.replay_gap.item(), bound)
    # Past this, a gradient of zero would pass: the reference is then no judge.
    error = math.hypot(*errors.values())
    yield Finding("rounding alone", step, error, expected.grad_norm / MARGIN)
    slack = from_first_rank(_gradient_slack(run.job, pair.exact, errors) if pair else None)
    yield from adopt(run, "gradient", step, pair.exact.gradients() if pair else {}, slack)

    outcome = run.stepper.update(tally, run.lr(step)).wait()
    for name, value in expected.losses.items():
        size, moved = (
            (1, forward.loss) if name == "loss" else (max(1, value), forward.router_logits)
        )
        bound = (LOSS_BOUND + MARGIN * moved) * size
        yield Finding(name, step, abs(getattr(outcome.totals, name) - value), bound)
    norm = expected.grad_norm
    yield Finding("grad_norm", step, abs(outcome.grad_norm - norm), OWN_NORM_SHARE * norm)
    of_updates = from_first_rank(pair.exact.update(run.lr(step), expected) if pair else None)
    assert of_updates is not None
    slack = {name: MARGIN * error for name, error in of_updates.items()}
    yield from adopt(run, "weights", step, pair.exact.weights() if pair else {}, slack)
    # A user's router may keep state that follows the rounding. Ours follows exact counts.
    biases = compare_biases(run, pair.exact if pair else None, step)
    yield from (finding for finding in biases if finding.what == "router bias")


def _gradient_slack(job: Job, reference: Reference, errors: dict[str, float]) -> dict[str, float]:
    """A small tensor's error is a small sample, and may be low by chance."""
    unit_roundoff, slack = torch.finfo(DTYPES[job.lowest_precision]).eps / 2, {}
    for name, grad in reference.gradients().items():
        error = max(errors[name], unit_roundoff * float(grad.norm()))
        slack[name] = MARGIN * error * (1 + _SMALL_SAMPLE / grad.numel())
    return slack


def _backward(
    run: Run, pair: _Pair | None, step: int, expected: ReferenceStep, whole: list[Batch]
) -> tuple[Tally, dict[str, float]]:
    """Run both sides at one loss scale, which halves on an overflow as it does in training."""
    stepper, batches, scale = run.stepper, run.batches(step), run.stepper.loss_scale
    of_whole, forced = ([replayed(run, expected, one) for one in of] for of in (whole, batches))
    while True:
        value = scale.value.item()
        errors = from_first_rank(
            pair.rounded.gradient_errors(whole, of_whole, value) if pair else None
        )
        assert errors is not None
        tally = stepper.backward(batches, forced)
        if value <= 1 or (math.isfinite(sum(errors.values())) and _is_finite(run)):
            return tally, errors
        stepper.model.free_sharded_gradients()
        scale.value.div_(2)


def _is_finite(run: Run) -> bool:
    finite = all(shard.grad.isfinite().all() for shard in run.stepper.model.trained)
    vote = torch.tensor(int(finite), device=run.loader.device)
    dist.all_reduce(vote, dist.ReduceOp.MIN)
    return bool(vote)
