"""Ring attention (Liu et al., 2023), with zigzag load balancing.

Each of R ranks keeps its queries, while the blocks of keys and values (KV blocks) rotate around the
ring. In each of R steps a rank attends to one block while it receives the next, and merges the
partial output into a running one by their log-sum-exp.

With contiguous shards, a causal mask would give the last rank far more work than the first. So the
sequence is split into 2R chunks, and rank r holds chunks r and 2R - 1 - r. This is the zigzag
layout, as in Llama 3 (Dubey et al., 2024) and Megatron's context parallelism. For R = 4:

    chunk   0  1  2  3  4  5  6  7
    rank    0  1  2  3  3  2  1  0

Every step then costs half a block:

    the rank's local block      is causal
    a lower rank's block        all queries attend to its first half
    a higher rank's block       the second half of the queries attend to all of it

Sliding windows and packed documents are never turned into a dense mask. The visible part of each
block is covered with tiles, which are full rectangles or causal triangles, because every fused
kernel takes those. The rest of the block is skipped.

An attention sink is one more block, of a single key whose value is zero. It is merged in last.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.models.attention.kernels import FLASH, choose_kernel, pad_heads, unpad_heads
from meshmoe.models.attention.mixer import Documents
from meshmoe.trainer.parallel.context.blocks import Mask, block_attention, block_attention_backward
from meshmoe.trainer.parallel.mesh import Axis

SINGLE_RANK = Axis(0, 1, None)  # type: ignore[arg-type]


def zigzag_positions(length: int, rank: int, ranks: int, device: torch.device) -> Tensor:
    """Return the positions that `rank` holds, of a sequence of `length` tokens."""
    positions = torch.arange(length, device=device)
    if ranks == 1:
        return positions
    chunks = positions.view(2 * ranks, -1)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def choose_ring_kernel(requested: str, q: Tensor, v: Tensor, *, masked: bool) -> str:
    """Choose the attention kernel for the ring, preferring FlashAttention.

    cuDNN runs only if it is requested by name, as it is after it has won a kernel trial.
    """
    if requested in ("auto", "torch"):
        requested = "flash"
    return choose_kernel(requested, q, v, masked=masked)


def ring_attention(
    axis: Axis,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    documents: Documents | None,
    kernel: str = "auto",
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute causal attention over a sequence that is sharded across the ranks of `axis`.

    `q` and the result are `[B, heads, S / R, D]`, and `k` and `v` are `[B, kv_heads, S / R, D]`,
    all at this rank's `zigzag_positions`. `documents` describes the unsharded sequences.
    """
    kernel = choose_ring_kernel(kernel, q, v, masked=window is not None or documents is not None)
    ring = _Ring(axis, window, documents, kernel)
    return unpad_heads(_RingAttention.apply(ring, *pad_heads(kernel, q, k, v), sinks), v)


class _Ring(NamedTuple):
    """The arguments of one call that are not tensors."""

    axis: Axis
    window: int | None
    documents: Documents | None
    kernel: str


class _Tile(NamedTuple):
    """One kernel call: local queries, the keys of a block that they see, and the mask between them.

    `queries` and `keys` index the first three dimensions of `[B, heads, S, D]`.
    """

    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    mask: Mask


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ring: _Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        # One tensor, so that a step is one send and one receive.
        local_kv = torch.cat([k.transpose(1, 2), v.transpose(1, 2)], 3).contiguous()
        batch, heads, length = q.shape[:3]
        value_size = v.shape[3]
        merged = q.new_empty(batch, heads, length, value_size, dtype=torch.float32)
        lse = merged.new_empty(batch, heads, length)
        for kv, tiles in _rotate_blocks(local_kv, ring):
            k, v = _split_kv(kv, q)
            for queries, keys, mask in tiles:
                out, tile_lse = block_attention(q[queries], k[keys], v[keys], mask, ring.kernel)
                if mask.causal and not mask.flipped:
                    # The diagonal is each query's first tile, so there is nothing to merge with.
                    merged[queries], lse[queries] = out, tile_lse
                    continue
                new_lse = torch.logaddexp(lse[queries], tile_lse)
                merged[queries].lerp_(out.float(), (tile_lse - new_lse).exp_()[..., None])
                lse[queries] = new_lse
        if sinks is not None:
            keys_lse, lse = lse, torch.logaddexp(lse, sinks.float()[:, None])
            merged *= (keys_lse - lse).exp_()[..., None]
        # Store it as [B, S, heads, D], so that the output projection saves this same memory for
        # its backward pass and not a transposed copy.
        out = q.new_empty(batch, length, heads, value_size).transpose(1, 2).copy_(merged).detach()
        ctx.ring = ring
        ctx.save_for_backward(q, local_kv, out, lse, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        """Rotate the KV blocks again, each followed one step behind by its accumulated gradient.

        Given the merged output and log-sum-exp, the tiles' gradients add up to the exact gradient.
        The last send returns each block's gradient to the rank that the block came from.
        """
        q, local_kv, out, lse, sinks = ctx.saved_tensors
        ring, grad_sinks = ctx.ring, None
        if sinks is not None:  # a sink only takes probability away from the keys
            probability = (sinks.float()[:, None] - lse).exp_()
            delta = (grad_out.float() * out).sum(-1)
            grad_sinks = -(probability * delta).sum((0, 2)).to(sinks.dtype)
        grad_q = torch.zeros_like(q, dtype=torch.float32)
        grad_exchange = None
        for kv, tiles in _rotate_blocks(local_kv, ring):
            k, v = _split_kv(kv, q)
            # Compute all tiles before waiting for the block's gradient, to overlap its transfer.
            tile_grads = []
            for queries, keys, mask in tiles:
                per_query = [x[queries] for x in (grad_out, q, out, lse)]
                dq, dk, dv = block_attention_backward(
                    per_query, k[keys], v[keys], mask, ring.kernel
                )
                grad_q[queries] += dq
                tile_grads.append((keys, dk, dv))
            if grad_exchange is None:
                grad_kv = local_kv.new_zeros(local_kv.shape, dtype=torch.float32)
            else:
                grad_kv = grad_exchange.wait()
            grad_k, grad_v = _split_kv(grad_kv, q)
            for keys, dk, dv in tile_grads:
                grad_k[keys] += dk
                grad_v[keys] += dv
            grad_exchange = _RingExchange(grad_kv, ring.axis)
        assert grad_exchange is not None
        grad_k, grad_v = _split_kv(grad_exchange.wait().to(q.dtype), q)
        return None, grad_q.to(q.dtype), grad_k, grad_v, grad_sinks


class _RingExchange:
    """Starts sending a tensor to the next rank, and receiving the previous rank's."""

    def __init__(self, tensor: Tensor, axis: Axis) -> None:
        self._sent = tensor  # kept alive until the send is complete
        self._received = tensor
        self._works: list[dist.Work] = []
        if axis.size == 1:
            return
        self._received = torch.empty_like(tensor)
        next_rank, previous_rank = (axis.rank + 1) % axis.size, (axis.rank - 1) % axis.size
        send = dist.P2POp(dist.isend, tensor, group=axis.group, group_peer=next_rank)
        receive = dist.P2POp(dist.irecv, self._received, group=axis.group, group_peer=previous_rank)
        self._works = dist.batch_isend_irecv([send, receive])

    def wait(self) -> Tensor:
        """Wait for both transfers, and return the previous rank's tensor."""
        for work in self._works:
            work.wait()
        return self._received


def _rotate_blocks(kv: Tensor, ring: _Ring) -> Iterator[tuple[Tensor, Iterator[_Tile]]]:
    """Yield each rank's KV block with its tiles, the local block first, prefetching the next."""
    for step in range(ring.axis.size):
        exchange = _RingExchange(kv, ring.axis) if step < ring.axis.size - 1 else None
        yield kv, _tiles(step, kv.shape[1], ring)
        if exchange is not None:
            kv = exchange.wait()


def _split_kv(kv: Tensor, q: Tensor) -> tuple[Tensor, ...]:
    """Split a block `[B, S, kv_heads, D + Dv]` into views of its keys and values, heads first."""
    return kv.transpose(1, 2).split([q.shape[3], kv.shape[3] - q.shape[3]], 3)


def _tiles(step: int, local_length: int, ring: _Ring) -> Iterator[_Tile]:
    """Yield the tiles of the KV block that comes from `step` ranks before this one."""
    everything = slice(None)
    # The batch rows and the global positions of each document.
    if ring.documents is None:
        spans = [(everything, range(local_length * ring.axis.size))]
    else:
        spans = [
            (slice(row, row + 1), range(start, stop))
            for row, edges in enumerate(ring.documents.edges)
            for start, stop in itertools.pairwise(edges)
        ]
    for rows, span in spans:
        for queries, keys, mask in _document_tiles(span, step, local_length, ring):
            yield _Tile((rows, everything, queries), (rows, everything, keys), mask)


def _document_tiles(
    span: range, step: int, local_length: int, ring: _Ring
) -> Iterator[tuple[slice, slice, Mask]]:
    """Yield the local query and key slices, and the mask, for the document at positions `span`."""
    ranks, chunk_size = ring.axis.size, local_length // 2
    query_rank = ring.axis.rank
    key_rank = (query_rank - step) % ranks

    def chunk_starts(rank: int) -> tuple[int, int]:
        """The later chunk comes first, so that every query meets the diagonal first."""
        return (2 * ranks - 1 - rank) * chunk_size, rank * chunk_size

    def local_index(position: int, rank: int) -> int:
        """Count the rank's positions that come before this global one."""
        if ranks == 1:  # the length may then be odd
            return position
        return sum(min(max(position - start, 0), chunk_size) for start in chunk_starts(rank))

    def local_slice(positions: range, rank: int) -> slice:
        """A rank holds its positions in order, so its part of any range is contiguous."""
        return slice(local_index(positions.start, rank), local_index(positions.stop, rank))

    def chunks_in_document(rank: int) -> Iterator[range]:
        if ranks == 1:
            yield span
            return
        for start in chunk_starts(rank):
            if chunk := range(max(start, span.start), min(start + chunk_size, span.stop)):
                yield chunk

    if ring.window is None or ring.window >= len(span):
        queries, keys = local_slice(span, query_rank), local_slice(span, key_rank)
        if key_rank < query_rank:
            keys = slice(keys.start, min(keys.stop, chunk_size))
        elif key_rank > query_rank:
            queries = slice(max(queries.start, chunk_size), queries.stop)
        if queries.start < queries.stop and keys.start < keys.stop:
            yield queries, keys, Mask(causal=key_rank == query_rank)
        return

    for chunks in itertools.product(chunks_in_document(query_rank), chunks_in_document(key_rank)):
        for attending, attended, mask in _window_tiles(*chunks, ring.window, ring.kernel in FLASH):
            yield local_slice(attending, query_rank), local_slice(attended, key_rank), mask


def _window_tiles(
    queries: range, keys: range, window: int, kernel_has_window: bool
) -> Iterator[tuple[range, range, Mask]]:
    """Tile the part of `keys` that a sliding window lets `queries` see, in global positions.

    The two ranges are either equal or disjoint. A query's diagonal tile comes before its others.
    """
    if queries == keys and kernel_has_window:
        yield queries, keys, Mask(causal=True, window=window)
    elif queries == keys:
        for start in queries[::window]:
            chunk = range(start, min(start + window, queries.stop))
            yield chunk, chunk, Mask(causal=True)
            yield from _window_tiles(chunk, range(keys.start, start), window, kernel_has_window)
    elif keys and keys.stop <= queries.start:
        # The nearest queries see all the keys.
        near = range(queries.start, min(queries.stop, keys.start + window))
        if near:
            yield near, keys, Mask()
        # Each query after those has lost one more of the earliest keys, which makes a triangle.
        far = range(
            max(queries.start, keys.start + window), min(queries.stop, keys.stop + window - 1)
        )
        if far:
            edge = range(far.start - window + 1, far.stop - window + 1)
            yield far, edge, Mask(causal=True, flipped=True)
            if edge.stop < keys.stop:
                yield far, range(edge.stop, keys.stop), Mask()
