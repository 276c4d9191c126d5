"""Ring attention: keys and values pass round the ranks, a block at a time, beside the computation.

Of a sequence's 2R pieces, rank r holds piece r and piece 2R - 1 - r. So all its queries see the
first half of an earlier rank's block, and the second half of them see all of a later rank's.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.parallel.blocks import Band, Sight, attend, attend_backward
from trainer.parallel.mesh import Axis


class _Pass:
    """Sends a tensor to the next rank, and takes the previous rank's."""

    def __init__(self, tensor: Tensor, axis: Axis) -> None:
        self._sent, self._coming = tensor, torch.empty_like(tensor)
        ways = (dist.isend, tensor, 1), (dist.irecv, self._coming, -1)
        self._works = dist.batch_isend_irecv(
            [
                dist.P2POp(op, data, group=axis.group, group_peer=(axis.rank + way) % axis.size)
                for op, data, way in ways
            ]
        )

    def wait(self) -> Tensor:
        for work in self._works:
            work.wait()
        return self._coming


class _Visit(NamedTuple):
    block: Tensor  # [2, B, key-value heads, S, D]
    queries: slice
    keys: slice
    sight: Sight


def ring_positions(length: int, rank: int, ranks: int, device: torch.device) -> Tensor:
    positions = torch.arange(length, device=device)
    if ranks == 1:
        return positions
    pieces = positions.view(2 * ranks, -1)
    return torch.cat([pieces[rank], pieces[-1 - rank]])


def _visits(block: Tensor, axis: Axis, window: int | None) -> Iterator[_Visit]:
    """This rank's block first. The next is on its way while the caller works on one."""
    half, whole = block.shape[3] // 2, slice(None)
    length = block.shape[3] * axis.size
    for step in range(axis.size):
        coming = _Pass(block, axis) if step < axis.size - 1 else None
        queries = slice(half, None) if step > axis.rank else whole
        keys = slice(half) if 0 < step <= axis.rank else whole
        sight: Sight = step == 0
        if window is not None and window < length:
            here, there = (
                ring_positions(length, rank % axis.size, axis.size, block.device)
                for rank in (axis.rank, axis.rank - step)
            )
            sight = Band(here[queries], there[keys], window)
        yield _Visit(block, queries, keys, sight)
        if coming is not None:
            block = coming.wait()


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, axis: Axis, window: int | None, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        own = torch.stack([k, v])
        for block, queries, keys, sight in _visits(own, axis, window):
            k, v = block[:, :, :, keys]
            part, part_lse = attend(q[:, :, queries], k, v, sight)
            if block is own:
                total, lse = part.float(), part_lse.clone()
                continue
            merged = torch.logaddexp(lse[:, :, queries], part_lse)
            total[:, :, queries].lerp_(part.float(), (part_lse - merged).exp_()[..., None])
            lse[:, :, queries] = merged
        # Laid out as the output projection wants it, so that the two keep one tensor.
        batch, heads, length, size = q.shape
        out = q.new_empty(batch, length, heads, size).transpose(1, 2).copy_(total).detach()
        ctx.axis, ctx.window = axis, window
        ctx.save_for_backward(q, own, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """With the merged output and log-sum-exp, a block's gradients are exact terms of the whole.

        A block's running gradient follows it round the ring, and one step further, to its home.
        """
        q, own, out, lse = ctx.saved_tensors
        grad_q, following = torch.zeros_like(q, dtype=torch.float32), None
        for block, queries, keys, sight in _visits(own, ctx.axis, ctx.window):
            (k, v), rows = block[:, :, :, keys], [x[:, :, queries] for x in (grad, q, out, lse)]
            by_q, *by_block = attend_backward(rows, k, v, sight)
            grad_q[:, :, queries] += by_q
            running = (
                following.wait() if following else own.new_zeros(own.shape, dtype=torch.float32)
            )
            for total, term in zip(running, by_block, strict=True):
                total[:, :, keys] += term
            following = _Pass(running, ctx.axis)
        assert following is not None
        return None, None, grad_q.to(q.dtype), *following.wait().to(q.dtype)


def ring_attention(axis: Axis, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    return _Ring.apply(axis, window, q, k, v)
