"""Compares the layout's sharded tensors with the reference's unsharded ones, then overwrites them.

Rank 0 broadcasts the reference's tensors, and every rank checks the shards that it holds, so a
replica that has drifted is caught too. Afterwards each shard takes the reference's values, so that
a rounding difference does not carry over into the next comparison.

A tensor that only one side has counts as infinitely different. Every function here is a collective,
and its `reference` argument is None on all ranks but rank 0.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.models.layers.parameters import parameter_specs, saved_buffers
from meshmoe.trainer.checkpoint.format import ROUTER_BIAS
from meshmoe.trainer.engine.loop import Run
from meshmoe.trainer.parallel.world import broadcast_object
from meshmoe.trainer.verify.reference import Reference
from meshmoe.trainer.verify.report import TENSOR_RTOL, Finding, tensor_bound

_BUCKET_ELEMENTS = 1 << 20


def max_over_ranks(value: Tensor) -> float:
    """Return the largest of all ranks' scalars, or infinity if any of them is NaN."""
    # An all-reduce with MAX may drop a NaN, because every comparison with NaN is false.
    value = value.nan_to_num(nan=math.inf, posinf=math.inf)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


def sync_weights(
    run: Run,
    reference: Reference | None,
    step: int,
    extra_bounds: Mapping[str, float] | None = None,
) -> list[Finding]:
    """Compare the weights with the reference's, and then copy the reference's into the shards.

    `extra_bounds` is added to the fp32 bounds, by parameter name.
    """
    quantity = "starting weights" if step == 0 else "weights"
    expected = reference.weights() if reference else None
    local = {shard.name: shard.weight for shard in run.stepper.model.shards}
    return _sync(run, local, expected, quantity, step, extra_bounds or {})


def sync_gradients(
    run: Run,
    reference: Reference | None,
    step: int,
    extra_bounds: Mapping[str, float] | None = None,
) -> list[Finding]:
    """Do the same as `sync_weights` for the gradients, allowing for the layout's loss scale."""
    expected = reference.gradients() if reference else None
    local = {shard.name: shard.grad for shard in run.stepper.model.trained}
    scale = run.stepper.loss_scale.value.item()
    return _sync(run, local, expected, "gradient", step, extra_bounds or {}, scale)


def sync_optimizer_state(run: Run, reference: Reference | None, step: int) -> list[Finding]:
    """Do the same for optimizer state that is rounded, where a last bit can tip an element."""
    if run.job.config.optimizer.state_dtype == "fp32":
        return []
    findings, stored = [], run.stepper.optimizer.state
    bounds = broadcast_object(reference.storage.bounds if reference else {})
    for role in sorted({role for _, role in bounds} - {"weight"}):
        local = {name: states[role].decode() for name, states in stored.items() if role in states}
        extra = {name: bound for (name, its_role), bound in bounds.items() if its_role == role}
        findings += _sync(
            run, local, reference.states(role) if reference else None, role, step, extra
        )
        for name, values in local.items():
            stored[name][role].load(values)
    return findings


def sync_buffers(run: Run, reference: Reference | None, step: int) -> list[Finding]:
    """Compare the persistent buffers with the reference's, and then copy the reference's in.

    The built-in router bias follows exact token counts, so it must match bit for bit. The state of
    a user's module may depend on rounding.
    """
    model, findings = run.stepper.model, []
    local = model.buffers()
    for name, template in saved_buffers(model.meta_model).items():
        if reference is not None:
            expected = reference.model.get_buffer(name)
        else:
            expected = torch.empty_like(template, device=model.meshes.device)
        dist.broadcast(expected, src=0)
        if name in local:
            error = (local[name].double() - expected.double()).abs().max()
            local[name].copy_(expected)
        else:  # another pipeline stage should hold it
            error = expected.new_full((), -1, dtype=torch.float64)
        difference = max_over_ranks(error)
        if difference < 0:  # none does
            difference = math.inf
        if name.endswith(ROUTER_BIAS) and not model.meta_model.config.has_custom_code:
            findings.append(Finding("router bias", step, difference, 0.0, name))
        else:
            bound = TENSOR_RTOL * float(expected.double().norm())
            findings.append(Finding("state", step, difference, bound, name))
    return findings


def _sync(
    run: Run,
    local: Mapping[str, Tensor],
    expected: Mapping[str, Tensor] | None,
    quantity: str,
    step: int,
    extra_bounds: Mapping[str, float],
    scale: float = 1.0,
) -> list[Finding]:
    """Compare `local / scale` with this rank's slices of `expected`, and overwrite `local`."""
    device, model = run.loader.device, run.stepper.model
    shards = {shard.name: shard for shard in model.shards}
    shapes = broadcast_object({name: tensor.shape for name, tensor in (expected or {}).items()})
    norms, rows = {}, []
    for name, unsharded in _broadcast_in_buckets(shapes, expected, device):
        norms[name] = float(torch.linalg.vector_norm(unsharded, dtype=torch.float64))
        row = 0.0, 0.0, 0
        if name in local:
            actual, wanted = local[name], shards[name].slice_of(unsharded)
            error = float((actual.to(device) / scale - wanted).double().square().sum())
            row = (error, error, actual.numel()) if shards[name].counted else (error, 0.0, 0)
            actual.copy_(wanted * scale)
        rows.append(row)

    distances = _distances(rows, [shape.numel() for shape in shapes.values()], device)
    # NF4's codes are no values, and must be equal.
    packed = {name for name, spec in parameter_specs(model.meta_model).items() if spec.nf4}
    norms |= dict.fromkeys(packed & norms.keys(), 0.0)
    global_norm = sum(norm**2 for norm in norms.values()) ** 0.5
    findings = []
    for (name, norm), distance in zip(norms.items(), distances, strict=True):
        bound = tensor_bound(norm, global_norm) + extra_bounds.get(name, 0)
        findings.append(Finding(quantity, step, distance, bound, name))
    for name in _union_over_ranks([name for name in local if name not in shapes]):
        findings.append(Finding(quantity, step, math.inf, 0.0, name))  # the reference lacks it
    return findings


def _distances(
    rows: Sequence[tuple[float, float, int]], sizes: Sequence[int], device: torch.device
) -> list[float]:
    """Combine all ranks' squared errors into each tensor's L2 distance from the reference.

    A rank's row for a tensor holds its shard's squared error. If that shard is the first replica,
    the row also holds the same error again and the shard's size, and otherwise two zeros.
    """
    table = torch.tensor(rows, dtype=torch.float64, device=device).view(len(rows), 3)
    table = table.nan_to_num(nan=math.inf, posinf=math.inf).T.contiguous()
    dist.all_reduce(table[0], dist.ReduceOp.MAX)
    dist.all_reduce(table[1:])
    return [
        # The first replicas together must hold every element exactly once.
        math.sqrt(max(worst_shard, first_replicas)) if elements == size else math.inf
        for (worst_shard, first_replicas, elements), size in zip(
            table.T.tolist(), sizes, strict=True
        )
    ]


def _union_over_ranks(names: list[str]) -> list[str]:
    by_rank: list[list[str]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(by_rank, names)
    return sorted(set(itertools.chain(*by_rank)))


def _broadcast_in_buckets(
    shapes: Mapping[str, torch.Size], tensors: Mapping[str, Tensor] | None, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Yield rank 0's `tensors` on every rank, by name. Small ones share a broadcast."""
    buckets: dict[int, list[str]] = {}
    elements = 0
    for name, shape in shapes.items():
        elements += shape.numel()
        buckets.setdefault(elements // _BUCKET_ELEMENTS, []).append(name)
    for names in buckets.values():
        sizes = [shapes[name].numel() for name in names]
        flat = torch.empty(sum(sizes), device=device)
        if tensors is not None:
            torch.cat([tensors[name].detach().flatten().float() for name in names], out=flat)
        dist.broadcast(flat, src=0)
        for name, chunk in zip(names, flat.split(sizes), strict=True):
            yield name, chunk.view(shapes[name])
