"""Ring attention: keys and values pass round the ranks, a block at a time, beside the computation.

Of a sequence's 2R pieces, rank r holds piece r and piece 2R - 1 - r. So all its queries see the
first half of an earlier rank's block, and the second half of them see all of a later rank's.
A sliding window is split into rectangles and triangles, which every fused kernel takes.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.models.attention.documents import Documents
from meshmoe.models.attention.kernels import FLASH, choose_kernel, pad_heads, unpad_heads
from meshmoe.trainer.parallel.context.blocks import Mask, attend, attend_backward
from meshmoe.trainer.parallel.mesh import Axis


class _Pass:
    """Sends a tensor to the next rank, and takes the previous rank's."""

    def __init__(self, tensor: Tensor, axis: Axis) -> None:
        self._sent, self._coming, self._works = tensor, tensor, []
        if axis.size == 1:
            return
        self._coming = torch.empty_like(tensor)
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


class _Plan(NamedTuple):
    axis: Axis
    window: int | None
    documents: Documents | None
    kernel: str


class _Tile(NamedTuple):
    """Some of this rank's queries, and the keys of a block that they see. Both index [B, _, S]."""

    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    mask: Mask


def ring_positions(length: int, rank: int, ranks: int, device: torch.device) -> Tensor:
    positions = torch.arange(length, device=device)
    if ranks == 1:
        return positions
    pieces = positions.view(2 * ranks, -1)
    return torch.cat([pieces[rank], pieces[-1 - rank]])


def _held_before(position: int, length: int, rank: int, ranks: int) -> int:
    """How many of a rank's positions are before this one."""
    size = length // (2 * ranks)
    return sum(min(max(position - piece * size, 0), size) for piece in (rank, 2 * ranks - 1 - rank))


def _window_tiles(
    queries: range, keys: range, window: int, native: bool
) -> Iterator[tuple[range, range, Mask]]:
    """Cover what a window lets `queries` see of `keys`. The two are equal, or do not overlap.

    A query's tile on the diagonal comes before its others. A `native` kernel takes a window there.
    """
    if queries == keys and native:
        yield queries, keys, Mask(causal=True, window=window)
    elif queries == keys:
        for first in queries[::window]:
            chunk = range(first, min(first + window, queries.stop))
            yield chunk, chunk, Mask(causal=True)
            yield from _window_tiles(chunk, range(keys.start, first), window, native)
    elif keys and keys.stop <= queries.start:
        if near := range(queries.start, min(queries.stop, keys.start + window)):
            yield near, keys, Mask()
        # Each of these queries has lost one more of the earliest keys.
        far = range(
            max(queries.start, keys.start + window), min(queries.stop, keys.stop + window - 1)
        )
        if far:
            edge = range(far.start - window + 1, far.stop - window + 1)
            yield far, edge, Mask(causal=True, flipped=True)
            if edge.stop < keys.stop:
                yield far, range(edge.stop, keys.stop), Mask()


def _document_tiles(
    span: range, step: int, held: int, plan: _Plan
) -> Iterator[tuple[slice, slice, Mask]]:
    """Of the document at these positions. On each rank, its tokens are neighbours."""
    axis, window = plan.axis, plan.window
    length, half = held * axis.size, held // 2
    here, there = axis.rank, (axis.rank - step) % axis.size

    def local(positions: range, rank: int) -> slice:
        ends = positions.start, positions.stop
        return slice(*(_held_before(end, length, rank, axis.size) for end in ends))

    if window is None or window >= len(span):
        queries, keys = local(span, here), local(span, there)
        queries = slice(max(queries.start, half if step > here else 0), queries.stop)
        keys = slice(keys.start, min(keys.stop, half if 0 < step <= here else held))
        if queries.start < queries.stop and keys.start < keys.stop:
            yield queries, keys, Mask(causal=step == 0)
        return

    def chunks(rank: int) -> Iterator[range]:
        """The later one first, so that a query meets the diagonal first."""
        for start in ((2 * axis.size - 1 - rank) * half, rank * half):
            if chunk := range(max(start, span.start), min(start + half, span.stop)):
                yield chunk

    for pair in itertools.product(chunks(here), chunks(there)):
        for seeing, seen, mask in _window_tiles(*pair, window, plan.kernel in FLASH):
            yield local(seeing, here), local(seen, there), mask


def _tiles(step: int, held: int, plan: _Plan) -> Iterator[_Tile]:
    """Of the block that comes from `step` ranks before this one."""
    whole = slice(None)
    spans = [(whole, range(held * plan.axis.size))]
    if plan.documents is not None:
        rows = ((slice(n, n + 1), edges) for n, edges in enumerate(plan.documents.edges))
        spans = [(row, range(*pair)) for row, edges in rows for pair in itertools.pairwise(edges)]
    for row, span in spans:
        for queries, keys, mask in _document_tiles(span, step, held, plan):
            yield _Tile((row, whole, queries), (row, whole, keys), mask)


def _visits(block: Tensor, plan: _Plan) -> Iterator[tuple[Tensor, Iterator[_Tile]]]:
    """Blocks [B, S, key-value heads, D + Dv], this rank's first. The next is always on its way."""
    for step in range(plan.axis.size):
        coming = _Pass(block, plan.axis) if step < plan.axis.size - 1 else None
        yield block, _tiles(step, block.shape[1], plan)
        if coming is not None:
            block = coming.wait()


def _split(block: Tensor, q: Tensor) -> tuple[Tensor, ...]:
    """Return a block's keys and values, as views [B, key-value heads, S, _]."""
    return block.transpose(1, 2).split([q.shape[3], block.shape[3] - q.shape[3]], 3)


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        own = torch.cat([k.transpose(1, 2), v.transpose(1, 2)], 3).contiguous()
        batch, heads, length, size = *q.shape[:3], v.shape[3]
        total = q.new_empty(batch, heads, length, size, dtype=torch.float32)
        lse = total.new_empty(q.shape[:3])
        for block, tiles in _visits(own, plan):
            k, v = _split(block, q)
            for queries, keys, mask in tiles:
                part, part_lse = attend(q[queries], k[keys], v[keys], mask, plan.kernel)
                if mask.causal and not mask.flipped:  # the diagonal: each query's first tile
                    total[queries], lse[queries] = part, part_lse
                    continue
                merged = torch.logaddexp(lse[queries], part_lse)
                total[queries].lerp_(part.float(), (part_lse - merged).exp_()[..., None])
                lse[queries] = merged
        # Laid out as the output projection wants it, so that the two keep one tensor.
        out = q.new_empty(batch, length, heads, size).transpose(1, 2).copy_(total).detach()
        ctx.plan = plan
        ctx.save_for_backward(q, own, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """With the merged output and log-sum-exp, a block's gradients are exact terms of the whole.

        A block's running gradient follows it round the ring, and one step further, to its home.
        """
        (q, own, out, lse), plan = ctx.saved_tensors, ctx.plan
        grad_q, following = torch.zeros_like(q, dtype=torch.float32), None
        for block, tiles in _visits(own, plan):
            (k, v), terms = _split(block, q), []
            for queries, keys, mask in tiles:
                rows = [x[queries] for x in (grad, q, out, lse)]
                by_q, *by_block = attend_backward(rows, k[keys], v[keys], mask, plan.kernel)
                grad_q[queries] += by_q
                terms.append((keys, by_block))
            running = (
                following.wait() if following else own.new_zeros(own.shape, dtype=torch.float32)
            )
            for keys, by_block in terms:
                for total, term in zip(_split(running, q), by_block, strict=True):
                    total[keys] += term
            following = _Pass(running, plan.axis)
        assert following is not None
        return None, grad_q.to(q.dtype), *_split(following.wait().to(q.dtype), q)


def ring_kernel(wish: str, q: Tensor, v: Tensor, *, masked: bool) -> str:
    """As `choose_kernel`, but cuDNN runs only where it is named, as it is after a trial."""
    return choose_kernel("flash" if wish in ("auto", "torch") else wish, q, v, masked=masked)


def ring_attention(
    axis: Axis,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    documents: Documents | None,
    kernel: str = "auto",
) -> Tensor:
    kernel = ring_kernel(kernel, q, v, masked=window is not None or documents is not None)
    out = _Ring.apply(_Plan(axis, window, documents, kernel), *pad_heads(kernel, q, k, v))
    return unpad_heads(out, v)
