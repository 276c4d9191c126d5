"""Collectives on activations. Each one's backward pass is its transpose.

So where several ranks hold the same activation, its gradient is the sum of theirs, and the same
goes for a weight. No rank's gradient is ever scaled or left out.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.trainer import compat
from meshmoe.trainer.parallel.mesh import Axis

_Map = Callable[[Tensor, Axis, int], Tensor]


def _gather(x: Tensor, axis: Axis, dim: int) -> Tensor:
    parts = x.new_empty(axis.size, *x.shape)
    compat.all_gather(parts.flatten(0, 1), x.contiguous(), group=axis.group)
    return torch.cat(parts.unbind(), dim) if x.shape[:dim].numel() > 1 else _joined(parts, dim)


def _joined(parts: Tensor, dim: int) -> Tensor:
    """Parts that already lie in order."""
    shape = list(parts.shape[1:])
    shape[dim] *= len(parts)
    return parts.resize_(shape)


def _scatter_sum(x: Tensor, axis: Axis, dim: int) -> Tensor:
    parts = x.unflatten(dim, (axis.size, -1)).movedim(dim % x.ndim, 0).contiguous()
    own = x.new_empty(parts.shape[1:])
    compat.reduce_scatter(own, parts.flatten(0, 1), group=axis.group)
    return own


def _add_up(x: Tensor, axis: Axis, dim: int) -> Tensor:
    dist.all_reduce(total := x.clone(memory_format=torch.contiguous_format), group=axis.group)
    return total


def _swap(x: Tensor, axis: Axis, dim: int) -> Tensor:
    dist.all_to_all_single(out := x.new_empty(x.shape), x.contiguous(), group=axis.group)
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: _Map, back: _Map, axis: Axis, dim: int) -> Tensor:
        ctx.back = back, axis, dim
        return there(x, axis, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        back, axis, dim = ctx.back
        return back(grad, axis, dim), None, None, None, None


def gather(x: Tensor, axis: Axis, dim: int) -> Tensor:
    """All ranks' parts, one after another along `dim`."""
    return _Linear.apply(x, _gather, _scatter_sum, axis, dim)


def scatter_sum(x: Tensor, axis: Axis, dim: int) -> Tensor:
    """This rank's part, along `dim`, of the sum over ranks."""
    return _Linear.apply(x, _scatter_sum, _gather, axis, dim)


def add_up(x: Tensor, axis: Axis) -> Tensor:
    return _Linear.apply(x, _add_up, _add_up, axis, 0)


def swap(x: Tensor, axis: Axis) -> Tensor:
    """[ranks, ...], by the rank that each goes to -> by the rank that each came from."""
    return _Linear.apply(x, _swap, _swap, axis, 0)


def own_part(x: Tensor, axis: Axis, dim: int) -> Tensor:
    """Of what all ranks hold alike. A view would keep the whole alive."""
    size = x.shape[dim] // axis.size
    return x.narrow(dim, axis.rank * size, size).clone(memory_format=torch.contiguous_format)
