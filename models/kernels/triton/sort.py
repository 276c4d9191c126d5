"""A stable counting sort of routing slots into rows, by expert or by rank, in two launches.

A slot is an index into the flattened [T, K] expert ids, and a bucket is an expert or a rank. In the
first launch, each program counts one chunk of the tokens by bucket. In the second, it sums the
counts of all earlier chunks, and numbers its rows from there.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshmoe.models.kernels.triton.common import FUSE, NO_SPILLS, row_tile

_MAX_CHUNKS = 128
_TILE_ELEMENTS = 2048
_OPTIONS = {"num_warps": 8} | NO_SPILLS | FUSE


@triton.jit
def _bucket(
    ids: tl.tensor, tokens: tl.tensor, end: tl.tensor, k: int, K: tl.constexpr, PER: tl.constexpr
) -> tl.tensor:
    """Return the bucket of each token's k-th id as a column, at PER experts a bucket, or -1."""
    chosen = tl.load(ids + tokens * K + k, mask=tokens < end, other=-1).to(tl.int32)
    return tl.where(chosen < 0, -1, chosen // PER)[:, None]


@triton.jit
def _pairs_by_bucket(
    ids: tl.tensor,
    tokens: tl.tensor,
    end: tl.tensor,
    K: tl.constexpr,
    PER: tl.constexpr,
    BLOCK_B: tl.constexpr,
) -> tl.tensor:
    """Return [tokens, buckets]: how many of each token's experts each bucket holds."""
    pairs = tl.zeros((tokens.shape[0], BLOCK_B), tl.int32)
    for k in range(K):
        pairs += (_bucket(ids, tokens, end, k, K, PER) == tl.arange(0, BLOCK_B)).to(tl.int32)
    return pairs


@triton.jit(do_not_specialize=["num_tokens", "chunk"])
def _count_kernel(
    ids: tl.tensor,
    counts: tl.tensor,
    num_tokens: int,
    chunk: int,
    K: tl.constexpr,
    PER: tl.constexpr,
    BUCKETS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_B: tl.constexpr,
) -> None:
    """Count one chunk's rows and (token, expert) pairs in each bucket."""
    start = tl.program_id(0) * chunk
    end = tl.minimum(start + chunk, num_tokens)
    rows = tl.zeros((BLOCK_T, BLOCK_B), tl.int32)
    pairs = tl.zeros((BLOCK_T, BLOCK_B), tl.int32)
    for first in range(start, end, BLOCK_T):
        more = _pairs_by_bucket(ids, first + tl.arange(0, BLOCK_T), end, K, PER, BLOCK_B)
        rows += tl.minimum(more, 1)
        pairs += more
    buckets = tl.arange(0, BLOCK_B)
    entries = counts + (tl.program_id(0) * BUCKETS + buckets) * 2
    tl.store(entries, tl.sum(rows, 0), mask=buckets < BUCKETS)
    tl.store(entries + 1, tl.sum(pairs, 0), mask=buckets < BUCKETS)


@triton.jit(do_not_specialize=["num_tokens", "chunk", "num_tiles"])
def _assign_kernel(
    ids: tl.tensor,
    counts: tl.tensor,
    row_of_slot: tl.tensor,
    slot_of_row: tl.tensor,
    bounds: tl.tensor,
    tiles: tl.tensor,
    num_tiles: int,
    ALIGN: tl.constexpr,
    num_tokens: int,
    chunk: int,
    K: tl.constexpr,
    PER: tl.constexpr,
    BUCKETS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_B: tl.constexpr,
) -> None:
    """Give each slot of one chunk its row. A bucket's rows start at a multiple of ALIGN."""
    program, programs, buckets = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK_B)
    sizes = tl.zeros((BLOCK_B,), tl.int32)
    before = tl.zeros((BLOCK_B,), tl.int32)
    for first in range(0, programs, BLOCK_T):
        chunks = first + tl.arange(0, BLOCK_T)[:, None]
        mask = (chunks < programs) & (buckets < BUCKETS)
        counted = tl.load(counts + (chunks * BUCKETS + buckets) * 2, mask=mask, other=0)
        sizes += tl.sum(counted, 0)
        before += tl.sum(tl.where(chunks < program, counted, 0), 0)
    padded = (sizes + ALIGN - 1) // ALIGN * ALIGN
    starts = tl.cumsum(padded, 0) - padded

    if tiles is not None:
        if program == 0:
            tl.store(bounds + 2 * buckets, starts, mask=buckets < BUCKETS)
            tl.store(bounds + 2 * buckets + 1, starts + sizes, mask=buckets < BUCKETS)
        for first in range(program * BLOCK_T, num_tiles, programs * BLOCK_T):
            tile = first + tl.arange(0, BLOCK_T)
            offset = tile[:, None] * ALIGN - starts
            owner = (offset >= 0) & (offset < sizes)  # true of one bucket, or none past the end
            tl.store(tiles + 2 * tile, tl.sum(tl.where(owner, buckets, 0), 1), tile < num_tiles)
            ends = tl.sum(tl.where(owner, starts + sizes, 0), 1)
            tl.store(tiles + 2 * tile + 1, ends, tile < num_tiles)

    next_row = starts + before
    end = tl.minimum(program * chunk + chunk, num_tokens)
    for first in range(program * chunk, end, BLOCK_T):
        tokens = first + tl.arange(0, BLOCK_T)
        in_bucket = tl.minimum(_pairs_by_bucket(ids, tokens, end, K, PER, BLOCK_B), 1)
        # Each row's number plus one. The token's first slot in a bucket takes it, and leaves 0.
        unclaimed = (next_row + tl.cumsum(in_bucket, 0)) * in_bucket
        next_row += tl.sum(in_bucket, 0)
        for k in range(K):
            here = _bucket(ids, tokens, end, k, K, PER) == buckets
            rows = tl.sum(tl.where(here, unclaimed, 0), 1) - 1
            unclaimed = tl.where(here, 0, unclaimed)
            tl.store(row_of_slot + tokens * K + k, rows, mask=tokens < end)
            if slot_of_row is not None:
                tl.store(slot_of_row + rows, tokens * K + k, mask=rows >= 0)


class CountingSort:
    """Gives each token of `ids` [T, K] one row in each bucket that holds any of its experts."""

    def __init__(self, ids: Tensor, experts_per_bucket: int, buckets: int) -> None:
        self._ids, (num_tokens, top_k) = ids.contiguous(), ids.shape
        block_t, block_b = row_tile(buckets, _TILE_ELEMENTS)
        chunk = block_t * max(1, triton.cdiv(num_tokens, block_t * _MAX_CHUNKS))
        self._grid = (max(1, triton.cdiv(num_tokens, chunk)),)
        self._sizes = num_tokens, chunk, top_k, experts_per_bucket, buckets, block_t, block_b
        # By chunk and bucket: the rows, and the (token, expert) pairs.
        self.counts = ids.new_empty(*self._grid, buckets, 2, dtype=torch.int32)
        _count_kernel[self._grid](self._ids, self.counts, *self._sizes, **_OPTIONS)

    def assign(self, tables: tuple[Tensor, Tensor, Tensor] | None = None, align: int = 1) -> Tensor:
        """Return each slot's row [T, K], or -1, and fill the `tables` of `ExpertRows` if given."""
        row_of_slot = torch.empty_like(self._ids, dtype=torch.int32)
        outputs = (None, None, None, 0) if tables is None else (*tables, len(tables[-1]))
        _assign_kernel[self._grid](
            self._ids, self.counts, row_of_slot, *outputs, align, *self._sizes, **_OPTIONS
        )
        return row_of_slot


class ExpertRows(NamedTuple):
    """Index tables, in int32, of R rows sorted by expert and padded to full tiles per expert.

    R is an upper bound, so that the host need not know the experts' loads. Tiles past the last
    expert's are never computed.
    """

    row_of_slot: Tensor  # [T, K], -1 where the expert is not on this rank
    slot_of_row: Tensor  # [R], unwritten on padding
    bounds: Tensor  # [E, 2]: each expert's first row, and the end of its rows before padding
    tiles: Tensor  # [R / tile rows, 2]: the tile's expert, and that expert's end


def sort_by_expert(
    expert_ids: Tensor, num_experts: int, num_pairs: int, tile_rows: int
) -> ExpertRows:
    """Sort slots by expert with no host sync. `num_pairs` bounds the ids that are not -1."""
    # At worst, each expert's last tile holds one row.
    num_tiles = (num_pairs + min(num_experts, num_pairs) * (tile_rows - 1)) // tile_rows
    sort = CountingSort(expert_ids.reshape(-1, 1), 1, num_experts)
    new = sort.counts.new_empty
    tables = new(num_tiles * tile_rows), new(num_experts, 2), new(num_tiles, 2)
    return ExpertRows(sort.assign(tables, tile_rows).view(expert_ids.shape), *tables)


@triton.jit
def count_row_tiles(bounds: tl.tensor, E: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Return the number of row tiles in use, from the end of the last expert's rows."""
    return (tl.load(bounds + 2 * E - 1) + BLOCK_M - 1) // BLOCK_M


@triton.jit
def slots_of_rows(
    slot_of_row: tl.tensor, first: tl.tensor, end: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr
) -> tuple:
    """Return the slots and the tokens of BLOCK rows. Both are -1 on padding."""
    rows = first + tl.arange(0, BLOCK)
    slots = tl.load(slot_of_row + rows)
    return tl.where(rows < end, slots, -1), tl.where(rows < end, slots // K, -1)
