"""Steps a layout and one process side by side.

Rounding can flip a near-tied routing choice, after which two correct runs drift apart. So each step
starts from the reference's weights and replays its choices, and both optimizers get its gradient.
Rank 0 holds the reference, and every rank checks its own shards, so replicas are checked too.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from models.moe.choice import TIE
from trainer.build import build
from trainer.config.job import Job
from trainer.loop import Run
from trainer.parallel.shards import ParameterShard
from trainer.parallel.world import from_first_rank
from trainer.verification.reference import Reference, ReferenceStep
from trainer.verification.report import (
    LOSS_BOUND,
    OWN_NORM_SHARE,
    Finding,
    Report,
    tensor_bound,
)

STEPS = 3
_BUCKET_ELEMENTS = 1 << 20


def compare(job: Job, device: torch.device) -> Report:
    """A collective. Every rank gets the same report."""
    return compare_run(build(job, device))


def compare_run(run: Run) -> Report:
    device = run.loader.device
    reference = Reference(run.job.config, device) if dist.get_rank() == 0 else None
    report = Report()
    report.findings += _adopt(run, "starting weights", 0, reference.weights() if reference else {})
    for step in range(1, min(STEPS, run.job.steps) + 1):
        report.findings += _compare_step(run, reference, step)
    return report


def _compare_step(run: Run, reference: Reference | None, step: int) -> Iterator[Finding]:
    stepper, loader = run.stepper, run.loader
    alone = replace(run, loader=replace(loader, rank=0, ranks=1))
    expected = from_first_rank(reference.backward(alone.batches(step)) if reference else None)
    assert isinstance(expected, ReferenceStep)

    stepper.model.units.begin_step()
    batches = run.batches(step)
    forced = [
        {
            layer: choices[batch.samples.cpu() % loader.global_batch_size].to(loader.device)
            for layer, choices in expected.choices.items()
        }
        for batch in batches
    ]
    tally = stepper.backward(batches, forced)
    dist.all_reduce(tally.replay_gap, dist.ReduceOp.MAX)
    yield Finding("routing scores", step, tally.replay_gap.item(), TIE)
    yield from _adopt(run, "gradient", step, reference.gradients() if reference else {})

    outcome = stepper.update(tally, run.lr(step)).wait()
    for name, value in expected.losses.items():
        # The router's losses are not in nats: a z-loss of 30 has no fp32 digit at 1e-6.
        bound = LOSS_BOUND * (1 if name == "loss" else max(1, value))
        yield Finding(name, step, abs(getattr(outcome.totals, name) - value), bound)
    norm = expected.grad_norm
    yield Finding("grad_norm", step, abs(outcome.grad_norm - norm), OWN_NORM_SHARE * norm)
    if reference is not None:
        reference.update(run.lr(step), expected)
    yield from _adopt(run, "weights", step, reference.weights() if reference else {})
    yield from _compare_biases(run, reference, step)


def _compare_biases(run: Run, reference: Reference | None, step: int) -> Iterator[Finding]:
    """They move by exact counts, so they must be equal to the bit."""
    for name, own in run.stepper.model.module.named_buffers():
        truth = reference.model.get_buffer(name) if reference else torch.empty_like(own)
        dist.broadcast(truth, src=0)
        dist.all_reduce(difference := (own - truth).abs().max(), dist.ReduceOp.MAX)
        own.copy_(truth)
        yield Finding("router bias", step, difference.item(), 0.0, name)


def _from_the_reference(
    shards: list[ParameterShard], truth: dict[str, Tensor], device: torch.device
) -> Iterator[tuple[ParameterShard, Tensor]]:
    """Each shard with rank 0's whole tensor. Small ones travel together."""
    ends = itertools.accumulate(shard.parameter.numel() for shard in shards)
    pairs = zip(shards, ends, strict=True)
    for _, members in itertools.groupby(pairs, lambda pair: pair[1] // _BUCKET_ELEMENTS):
        bucket = [shard for shard, _ in members]
        sizes = [shard.parameter.numel() for shard in bucket]
        flat = torch.empty(sum(sizes), device=device)
        if truth:
            torch.cat([truth[shard.name].detach().flatten() for shard in bucket], out=flat)
        dist.broadcast(flat, src=0)
        for shard, part in zip(bucket, flat.split(sizes), strict=True):
            yield shard, part.view(shard.parameter.shape)


def _adopt(run: Run, what: str, step: int, truth: dict[str, Tensor]) -> list[Finding]:
    """Measure each shard against rank 0's whole tensor, and then take that tensor's values."""
    shards, device = run.stepper.model.shards, run.loader.device
    errors, norms = [], []
    for shard, whole in _from_the_reference(shards, truth, device):
        own = shard.grad if what == "gradient" else shard.weight
        errors.append((own.to(device) - shard.cut(whole)).double().square().sum())
        norms.append(float(torch.linalg.vector_norm(whole, dtype=torch.float64)))
        own.copy_(shard.cut(whole))
    one_shard = torch.stack(errors).nan_to_num(nan=torch.inf, posinf=torch.inf)
    one_copy = one_shard.where(torch.tensor([shard.counted for shard in shards], device=device), 0)
    dist.all_reduce(one_copy)
    dist.all_reduce(one_shard, dist.ReduceOp.MAX)
    differences = one_copy.maximum(one_shard).sqrt().tolist()
    total = sum(norm**2 for norm in norms) ** 0.5
    return [
        Finding(what, step, difference, tensor_bound(norm, total), shard.name)
        for shard, difference, norm in zip(shards, differences, norms, strict=True)
    ]
