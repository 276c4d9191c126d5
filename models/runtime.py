"""What a parallel layout gives a module: plain functions and numbers, and no process group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from meshmoe.models.attention.sdpa import AttentionCore
from meshmoe.models.layers.module import Module
from meshmoe.models.moe.aux_loss import CountPool
from meshmoe.models.moe.backends import Backend
from meshmoe.models.moe.dispatcher import Dispatcher
from meshmoe.models.vision.attention import ImageAttention


@dataclass(frozen=True)
class TensorGroup:
    """This rank's tensor-parallel group. Both collectives are differentiable."""

    rank: int
    size: int
    all_reduce: Callable[[Tensor], Tensor]
    all_gather: Callable[[Tensor], Tensor]  # along the first dimension


@dataclass(frozen=True)
class UlyssesGroup:
    """This rank's Ulysses group, and its two differentiable all_to_alls."""

    rank: int
    size: int
    # Several tensors, each [B, local positions, heads x D] -> [B, S, local heads x D].
    positions_to_heads: Callable[[Sequence[Tensor]], list[Tensor]]
    heads_to_positions: Callable[[Tensor], Tensor]  # the inverse, for one tensor


@dataclass(frozen=True)
class Runtime:
    """The argument of `Module.bind_runtime`. An unbound module runs as on one process."""

    tensor: TensorGroup
    tensor_sharded: bool  # whether `tp_plan` shards this module's heads or width
    attention_core: AttentionCore  # with Ulysses and ring attention inside, if they are on
    image_attention: ImageAttention  # the core of a vision encoder's attention
    ulysses: UlyssesGroup | None  # None if the group has one rank
    pool_counts: CountPool | None  # all-reduces tokens per expert; None if the group has one rank
    # For a module with expert weights: takes the count of its local experts.
    make_experts_runner: Callable[[int], tuple[Dispatcher, Backend]]
    # Calls a pure function whose result selective recompute may drop and compute again.
    run_cheap: Callable[..., Tensor]


def bind(model: nn.Module, runtime_for: Callable[[str], Runtime]) -> None:
    """Bind every module that takes a runtime to the one for its name."""
    for name, module in model.named_modules():
        if isinstance(module, Module):
            module.bind_runtime(runtime_for(name))
