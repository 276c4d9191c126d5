"""What each parameter's axes mean, and its starting values.

An element's value depends only on the seed, the parameter's name and the element's index in the
whole tensor, so a rank makes its own slice and every layout starts from the same weights.
torch's generators cannot do that: their values change with the size of the tensor.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from meshmoe.models.kernels.counter_rng import key_for, normal

_CHUNK = 1 << 18  # elements drawn at a time, so the 64-bit temporaries stay small
PLAIN = "plain"  # an axis that nothing is known of, and that only FSDP cuts


@dataclass(frozen=True)
class ParameterSpec:
    axes: tuple[str, ...]  # of: expert, part, heads, width, vocabulary, hidden, head_dim, choice
    constant: float | None = None  # None: normal, with the model's init_std
    declared: bool = True  # if not, it is a user's, and starts as its constructor left it


class SpecModule(nn.Module):
    """A module that declares its parameters' axes as it makes them."""

    def __init__(self) -> None:
        super().__init__()
        # Kept on the module: sharding replaces the parameter objects, and their attributes.
        self.specs: dict[str, ParameterSpec] = {}

    def declare(self, name: str, sizes: dict[str, int], constant: float | None = None) -> None:
        self.specs[name] = ParameterSpec(tuple(sizes), constant)
        self.register_parameter(name, nn.Parameter(torch.empty(*sizes.values())))


def parameter_specs(model: nn.Module) -> dict[str, ParameterSpec]:
    declared = {
        f"{prefix}.{name}".lstrip("."): spec
        for prefix, module in model.named_modules()
        if isinstance(module, SpecModule)
        for name, spec in module.specs.items()
    }
    return {
        name: declared.get(name) or ParameterSpec((PLAIN,) * weight.ndim, declared=False)
        for name, weight in model.named_parameters()
    }


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The state that is not learnt by gradients."""
    persistent = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


@torch.no_grad()
def fill_slice(
    local: Tensor,
    name: str,
    spec: ParameterSpec,
    *,
    shape: Sequence[int],
    offsets: Sequence[int],
    seed: int,
    std: float,
) -> None:
    """Give `local`, the box at `offsets` in a whole tensor of `shape`, its starting values."""
    if spec.constant is not None:
        local.fill_(spec.constant)
        return
    if local.numel() == 0 or not spec.declared:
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
    rows = max(1, _CHUNK // len(columns))
    blocks = local.view(-1, len(columns)).split(rows)
    for block, starts in zip(blocks, row_starts.split(rows), strict=True):
        block.copy_(normal(key, starts[:, None] + columns).mul_(std))


def initialise(model: nn.Module, *, seed: int, std: float) -> None:
    """Fill a model that is not sharded."""
    specs = parameter_specs(model)
    for name, whole in model.named_parameters():
        origin = [0] * whole.ndim
        fill_slice(whole, name, specs[name], shape=whole.shape, offsets=origin, seed=seed, std=std)
