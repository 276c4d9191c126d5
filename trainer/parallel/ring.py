"""Ring attention: keys and values pass round the ranks, a block at a time, beside the computation.

Of a sequence's 2R pieces, rank r holds piece r and piece 2R - 1 - r. So all its queries see the
first half of an earlier rank's block, and the second half of them see all of a later rank's.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from models.documents import Documents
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


class _Meeting(NamedTuple):
    """Some of this rank's queries, and the keys of a block that they see. Both index [B, _, S]."""

    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    sight: Sight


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


def _meetings(
    step: int, block: Tensor, axis: Axis, window: int | None, documents: Documents | None
) -> Iterator[_Meeting]:
    """One for each document that the two ranks share. On each, its tokens are neighbours."""
    held, whole = block.shape[3], slice(None)
    length, ranks = held * axis.size, (axis.rank, (axis.rank - step) % axis.size)
    first_query = held // 2 if step > axis.rank else 0
    last_key = held // 2 if 0 < step <= axis.rank else held
    spans = [(whole, 0, length)]
    if documents is not None:
        rows = ((slice(n, n + 1), edges) for n, edges in enumerate(documents.edges))
        spans = [(row, *pair) for row, edges in rows for pair in itertools.pairwise(edges)]
    for row, start, stop in spans:
        here, there = (
            [_held_before(n, length, r, axis.size) for n in (start, stop)] for r in ranks
        )
        queries, keys = (
            slice(max(here[0], first_query), here[1]),
            slice(there[0], min(there[1], last_key)),
        )
        if queries.start >= queries.stop or keys.start >= keys.stop:
            continue
        sight: Sight = step == 0
        if window is not None and window < stop - start:
            own, theirs = (ring_positions(length, r, axis.size, block.device) for r in ranks)
            sight = Band(own[queries], theirs[keys], window)
        yield _Meeting((row, whole, queries), (row, whole, keys), sight)


def _visits(
    block: Tensor, axis: Axis, window: int | None, documents: Documents | None
) -> Iterator[tuple[Tensor, Iterator[_Meeting]]]:
    """Blocks [2, B, key-value heads, S, D], this rank's first. The next is always on its way."""
    for step in range(axis.size):
        coming = _Pass(block, axis) if step < axis.size - 1 else None
        yield block, _meetings(step, block, axis, window, documents)
        if coming is not None:
            block = coming.wait()


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        own = torch.stack([k, v])
        total = q.new_empty(q.shape, dtype=torch.float32)
        lse = total.new_empty(q.shape[:3])
        for block, meetings in _visits(own, *plan):
            for queries, keys, sight in meetings:
                part, part_lse = attend(q[queries], block[0][keys], block[1][keys], sight)
                if block is own:  # where every query has a key
                    total[queries], lse[queries] = part, part_lse
                    continue
                merged = torch.logaddexp(lse[queries], part_lse)
                total[queries].lerp_(part.float(), (part_lse - merged).exp_()[..., None])
                lse[queries] = merged
        # Laid out as the output projection wants it, so that the two keep one tensor.
        batch, heads, length, size = q.shape
        out = q.new_empty(batch, length, heads, size).transpose(1, 2).copy_(total).detach()
        ctx.plan = plan
        ctx.save_for_backward(q, own, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """With the merged output and log-sum-exp, a block's gradients are exact terms of the whole.

        A block's running gradient follows it round the ring, and one step further, to its home.
        """
        q, own, out, lse = ctx.saved_tensors
        grad_q, following = torch.zeros_like(q, dtype=torch.float32), None
        for block, meetings in _visits(own, *ctx.plan):
            terms = []
            for queries, keys, sight in meetings:
                rows = [x[queries] for x in (grad, q, out, lse)]
                by_q, *by_block = attend_backward(rows, block[0][keys], block[1][keys], sight)
                grad_q[queries] += by_q
                terms.append((keys, by_block))
            running = (
                following.wait() if following else own.new_zeros(own.shape, dtype=torch.float32)
            )
            for keys, by_block in terms:
                for total, term in zip(running, by_block, strict=True):
                    total[keys] += term
            following = _Pass(running, ctx.plan[0])
        assert following is not None
        return None, grad_q.to(q.dtype), *following.wait().to(q.dtype)


def ring_attention(
    axis: Axis, q: Tensor, k: Tensor, v: Tensor, window: int | None, documents: Documents | None
) -> Tensor:
    return _Ring.apply((axis, window, documents), q, k, v)
