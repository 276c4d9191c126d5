"""Steps a layout and one process side by side.

Rounding can flip a near-tied routing choice, after which two correct runs drift apart. So each step
starts from the reference's weights and replays its choices, and both optimizers get its gradient.
Rank 0 holds the reference, and every rank checks its own shards, so replicas are checked too.
"""

import itertools
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.models.layers.parameters import saved_buffers
from meshmoe.models.moe.choice import TIE
from meshmoe.trainer.checkpoint.format import ROUTER_BIAS
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import Run
from meshmoe.trainer.parallel.world import from_first_rank
from meshmoe.trainer.verify.reference import Reference, ReferenceStep
from meshmoe.trainer.verify.report import (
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
    report.findings += adopt(run, "starting weights", 0, reference.weights() if reference else {})
    for step in range(1, min(STEPS, run.job.steps) + 1):
        report.findings += _compare_step(run, reference, step)
    return report


def whole_batches(run: Run, step: int) -> list[Batch]:
    """Every rank's micro-batches of this step."""
    return replace(run, loader=replace(run.loader, rank=0, ranks=1)).batches(step)


def replayed(run: Run, expected: ReferenceStep, batch: Batch) -> dict[int, Tensor]:
    """The reference's expert choices for this micro-batch, by layer."""
    rows = batch.samples.cpu() % run.loader.global_batch_size
    return {layer: ids[rows].to(run.loader.device) for layer, ids in expected.choices.items()}


def _compare_step(run: Run, reference: Reference | None, step: int) -> Iterator[Finding]:
    stepper = run.stepper
    expected = from_first_rank(reference.backward(whole_batches(run, step)) if reference else None)
    assert isinstance(expected, ReferenceStep)

    batches = run.batches(step)
    forced = [replayed(run, expected, batch) for batch in batches]
    tally = stepper.backward(batches, forced)
    dist.all_reduce(tally.replay_gap, dist.ReduceOp.MAX)
    yield Finding("routing scores", step, tally.replay_gap.item(), TIE)
    yield from adopt(run, "gradient", step, reference.gradients() if reference else {})

    outcome = stepper.update(tally, run.lr(step)).wait()
    for name, value in expected.losses.items():
        # The router's losses are not in nats: a z-loss of 30 has no fp32 digit at 1e-6.
        bound = LOSS_BOUND * (1 if name == "loss" else max(1, value))
        yield Finding(name, step, abs(getattr(outcome.totals, name) - value), bound)
    for name, value in outcome.totals.router_metrics.items():
        mean = statistics.fmean(own[name] for own in expected.metrics.values())
        yield Finding(f"router/{name}", step, abs(value - mean), LOSS_BOUND * max(1, abs(mean)))
    norm = expected.grad_norm
    yield Finding("grad_norm", step, abs(outcome.grad_norm - norm), OWN_NORM_SHARE * norm)
    if reference is not None:
        reference.update(run.lr(step), expected)
    yield from adopt(run, "weights", step, reference.weights() if reference else {})
    yield from compare_biases(run, reference, step)


def compare_biases(run: Run, reference: Reference | None, step: int) -> Iterator[Finding]:
    """Ours move by exact counts, so they must be equal to the bit. A user's state may round."""
    model, held = run.stepper.model, run.stepper.model.buffers()
    for name, like in saved_buffers(model.whole).items():
        truth = torch.empty_like(like, device=model.meshes.device)
        dist.broadcast(truth := reference.model.get_buffer(name) if reference else truth, src=0)
        own = held.get(name, truth)
        dist.all_reduce(difference := (own - truth).abs().max(), dist.ReduceOp.MAX)
        own.copy_(truth)
        if name.endswith(ROUTER_BIAS) and not model.whole.config.has_own_code:
            yield Finding("router bias", step, difference.item(), 0.0, name)
        else:
            yield Finding(
                "state", step, difference.item(), OWN_NORM_SHARE * float(truth.norm()), name
            )


def _from_the_reference(
    shapes: dict[str, torch.Size], truth: dict[str, Tensor], device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Rank 0's whole tensors, by name. Small ones travel together."""
    pairs = zip(shapes, itertools.accumulate(s.numel() for s in shapes.values()), strict=True)
    for _, members in itertools.groupby(pairs, lambda pair: pair[1] // _BUCKET_ELEMENTS):
        bucket = [name for name, _ in members]
        sizes = [shapes[name].numel() for name in bucket]
        flat = torch.empty(sum(sizes), device=device)
        if truth:
            torch.cat([truth[name].detach().flatten() for name in bucket], out=flat)
        dist.broadcast(flat, src=0)
        for name, part in zip(bucket, flat.split(sizes), strict=True):
            yield name, part.view(shapes[name])


def adopt(
    run: Run,
    what: str,
    step: int,
    truth: dict[str, Tensor],
    slack: Mapping[str, float] | None = None,
) -> list[Finding]:
    """Measure each shard against rank 0's whole tensor, and then take that tensor's values.

    `slack` is added to the fp32 bounds, by parameter.
    """
    scale, slack = run.stepper.loss_scale.value.item() if what == "gradient" else 1.0, slack or {}
    model, device = run.stepper.model, run.loader.device
    shards = {shard.name: shard for shard in model.shards}
    norms, rows = {}, []
    fixed = model.selection.frozen if what == "gradient" else []
    shapes = {n: w.shape for n, w in model.whole.named_parameters() if not is_within(n, fixed)}
    for name, whole in _from_the_reference(shapes, truth, device):
        norms[name] = float(torch.linalg.vector_norm(whole, dtype=torch.float64))
        error, counted = 0.0, 0
        if (shard := shards.get(name)) is not None:
            own = shard.grad if what == "gradient" else shard.weight
            error = float((own.to(device) / scale - shard.cut(whole)).double().square().sum())
            counted = own.numel() * shard.counted
            own.copy_(shard.cut(whole)).mul_(scale)
        # The last adds up to 0 only if the ranks together hold every element once.
        rows.append((error, error if counted else 0.0, counted - whole.numel() * bool(truth)))
    table = torch.tensor(rows, dtype=torch.float64, device=device)
    table = table.nan_to_num(nan=torch.inf, posinf=torch.inf).T.contiguous()
    dist.all_reduce(table[0], dist.ReduceOp.MAX)
    dist.all_reduce(table[1:])
    one_shard, one_copy, uncovered = table
    differences = one_copy.maximum(one_shard).where(uncovered == 0, torch.inf).sqrt().tolist()
    total = sum(norm**2 for norm in norms.values()) ** 0.5
    return [
        Finding(what, step, difference, tensor_bound(norm, total) + slack.get(name, 0), name)
        for (name, norm), difference in zip(norms.items(), differences, strict=True)
    ]
