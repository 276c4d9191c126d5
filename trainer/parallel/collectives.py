"""Differentiable collectives on activations, for tensor, sequence and context parallelism.

Each collective is a linear map, and its backward pass is the transpose of that map:

    forward           backward
    all_reduce        all_reduce
    all_gather        reduce_scatter
    reduce_scatter    all_gather
    all_to_all        all_to_all

Megatron-LM (Shoeybi et al., 2019) brackets a tensor-parallel block with two operators. f, at the
entry, is the identity in the forward pass and an all-reduce in the backward pass. g, at the exit,
is the reverse. Every rank then holds the full gradient of a replicated activation.

Here each rank holds a *partial* gradient of anything replicated, whether an activation or a weight,
and the true gradient is the sum over the replicas. So there is no f: its all-reduce happens in the
backward pass of the previous block's g. The communication is the same, and no rank's gradient ever
has to be scaled or discarded.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.trainer import compat
from meshmoe.trainer.parallel.mesh import Axis


def all_reduce(x: Tensor, axis: Axis) -> Tensor:
    """Sum `x` over the ranks of `axis`, and return the sum on every rank.

    This is Megatron-LM's g, which follows a row-parallel linear layer.
    """
    return _Collective.apply(x, _all_reduce, _all_reduce, axis, 0)


def all_gather(x: Tensor, axis: Axis, dim: int) -> Tensor:
    """Concatenate every rank's `x` along `dim`, in rank order.

    With sequence parallelism (Korthikanti et al., 2022) this is the entry to a tensor-parallel
    block: `[B, S / ranks, H]` becomes `[B, S, H]`.
    """
    return _Collective.apply(x, _all_gather, _reduce_scatter, axis, dim)


def reduce_scatter(x: Tensor, axis: Axis, dim: int) -> Tensor:
    """Sum `x` over the ranks of `axis`, and return this rank's chunk of the sum along `dim`.

    With sequence parallelism this replaces `all_reduce` at the exit of a tensor-parallel block.
    """
    return _Collective.apply(x, _reduce_scatter, _all_gather, axis, dim)


def all_to_all(x: Tensor, axis: Axis) -> Tensor:
    """Send `x[r]` to rank r, and return a tensor whose entry r came from rank r.

    `x` is `[ranks, ...]`. DeepSpeed-Ulysses (Jacobs et al., 2023) uses this to turn a shard of the
    sequence into a shard of the heads, and back. Token dispatch needs uneven splits, and has its
    own all-to-all in `parallel.expert`.
    """
    return _Collective.apply(x, _all_to_all, _all_to_all, axis, 0)


def local_chunk(x: Tensor, axis: Axis, dim: int) -> Tensor:
    """Return this rank's chunk, along `dim`, of a replicated tensor. Nothing is communicated."""
    size = x.shape[dim] // axis.size
    # Copy, because a view would keep all of `x` alive.
    return x.narrow(dim, axis.rank * size, size).clone(memory_format=torch.contiguous_format)


# A collective outside autograd. All four take `dim`, so that one autograd function serves them.
_Op = Callable[[Tensor, Axis, int], Tensor]


class _Collective(torch.autograd.Function):
    """Runs `op` in the forward pass and `transpose` in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, op: _Op, transpose: _Op, axis: Axis, dim: int) -> Tensor:
        ctx.transpose, ctx.axis, ctx.dim = transpose, axis, dim
        return op(x, axis, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.transpose(grad, ctx.axis, ctx.dim), None, None, None, None


def _all_reduce(x: Tensor, axis: Axis, dim: int) -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(out, group=axis.group)
    return out


def _all_gather(x: Tensor, axis: Axis, dim: int) -> Tensor:
    chunks = x.new_empty(axis.size, *x.shape)
    compat.all_gather(chunks.flatten(0, 1), x.contiguous(), group=axis.group)
    if x.shape[:dim].numel() > 1:
        return torch.cat(chunks.unbind(), dim)
    # Nothing lies outside `dim`, so the chunks are already concatenated in memory.
    shape = list(x.shape)
    shape[dim] *= axis.size
    return chunks.resize_(shape)


def _reduce_scatter(x: Tensor, axis: Axis, dim: int) -> Tensor:
    chunks = x.unflatten(dim, (axis.size, -1)).movedim(dim % x.ndim, 0).contiguous()
    out = x.new_empty(chunks.shape[1:])
    compat.reduce_scatter(out, chunks.flatten(0, 1), group=axis.group)
    return out


def _all_to_all(x: Tensor, axis: Axis, dim: int) -> Tensor:
    out = x.new_empty(x.shape)
    dist.all_to_all_single(out, x.contiguous(), group=axis.group)
    return out
