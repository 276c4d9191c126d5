"""Lists a model's parameters with their axes, and initialises them the same way in any layout.

An element's value depends only on the seed, the parameter's name and the element's index in the
unsharded tensor, so each rank draws only its own shard. torch's generators cannot do that: their
values change with the size of the tensor.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from meshmoe.models.kernels.counter_rng import key_for, normal, uniform
from meshmoe.models.layers.module import Module, ParameterSpec

# The elements drawn at a time: few enough for a CPU's cache, or enough to keep a GPU busy.
_CPU_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 22
PLAIN = "plain"  # an axis of a user's parameter, which only FSDP shards


def parameter_specs(model: nn.Module) -> dict[str, ParameterSpec]:
    """Return every parameter's spec by name. A user's undeclared parameters get plain axes."""
    declared = {
        f"{prefix}.{name}".lstrip("."): spec
        for prefix, module in model.named_modules()
        if isinstance(module, Module)
        for name, spec in module.declared_specs.items()
    }
    return {
        name: declared.get(name) or ParameterSpec((PLAIN,) * weight.ndim, declared=False)
        for name, weight in model.named_parameters()
    }


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the persistent buffers: the state that checkpoints hold beside the parameters."""
    persistent = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


@torch.no_grad()
def initialise_shard(
    local: Tensor,
    name: str,
    spec: ParameterSpec,
    *,
    shape: Sequence[int],
    offsets: Sequence[int],
    seed: int,
    std: float,
) -> None:
    """Fill `local`, the shard at `offsets` of a global tensor of `shape`, with initial values."""
    if spec.constant is not None:
        local.fill_(spec.constant)
        return
    if local.numel() == 0 or not spec.declared or spec.nf4:  # packed weights are always loaded
        return
    key = key_for(seed, name)
    indices = [
        torch.arange(offset, offset + size, device=local.device) * math.prod(shape[dim + 1 :])
        for dim, (offset, size) in enumerate(zip(offsets, local.shape, strict=True))
    ]
    columns = indices.pop()
    row_starts = columns.new_zeros(1)
    for index in indices:
        row_starts = (row_starts[:, None] + index).flatten()
    rows = max(1, (_CPU_CHUNK if local.is_cpu else _GPU_CHUNK) // len(columns))
    blocks = local.view(-1, len(columns)).split(rows)
    for block, starts in zip(blocks, row_starts.split(rows), strict=True):
        counters = starts[:, None] + columns
        if spec.draw is None:
            block.copy_(normal(key, counters).mul_(std))
        else:
            block.copy_(spec.draw((uniform(key, counters) + 1) / 2))


def initialise_buffers(model: nn.Module) -> None:
    """Fill every buffer with zeros, or with the constant that its module states."""
    for module in model.modules():
        constants = module.buffer_constants if isinstance(module, Module) else {}
        for name, buffer in module.named_buffers(recurse=False):
            buffer.fill_(constants.get(name, 0))


def initialise(model: nn.Module, *, seed: int, std: float) -> None:
    """Initialise an unsharded model."""
    specs = parameter_specs(model)
    for name, weight in model.named_parameters():
        origin = [0] * weight.ndim
        initialise_shard(
            weight, name, specs[name], shape=weight.shape, offsets=origin, seed=seed, std=std
        )
