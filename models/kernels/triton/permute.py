"""Sort the (token, expert) pairs into rows, and sum rows back to their tokens.

Tokens are never copied into that order: the products gather them as they load.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.kernels.triton.tiles import FUSE, place_tile

_SUM_TOKENS, _SUM_COLUMNS = 8, 256


class Rows(NamedTuple):
    """R rows sorted by expert, in int32. R may be a bound: nothing touches the surplus rows."""

    slot_of_row: Tensor  # [R], the place in the flattened [T, K]
    token_of_row: Tensor  # [R]
    row_of_slot: Tensor  # [T, K], -1 where the expert is not here
    bounds: Tensor  # [E + 1], where each expert's rows start
    tiles: Tensor  # [tiles, 3]: expert, first row, the expert's end; first >= end if surplus


@triton.jit
def _index_kernel(
    sorted_slots: tl.tensor,
    slot_of_row: tl.tensor,
    token_of_row: tl.tensor,
    row_of_slot: tl.tensor,
    bounds: tl.tensor,
    tiles: tl.tensor,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    experts = tl.arange(0, BLOCK_E)
    starts = tl.load(bounds + experts, mask=experts < EXPERTS, other=0)
    ends = tl.load(bounds + experts + 1, mask=experts < EXPERTS, other=0)
    counts = (ends - starts + BLOCK_M - 1) // BLOCK_M
    place = tile - (tl.cumsum(counts, 0) - counts)
    owner = (place >= 0) & (place < counts)  # true of one expert, or of none for a surplus tile
    first = tl.sum(tl.where(owner, starts + place * BLOCK_M, 0))
    end = tl.sum(tl.where(owner, ends, 0))
    tl.store(tiles + 3 * tile, tl.sum(tl.where(owner, experts, 0)))
    tl.store(tiles + 3 * tile + 1, first)
    tl.store(tiles + 3 * tile + 2, end)

    rows = first + tl.arange(0, BLOCK_M)
    slots = tl.load(sorted_slots + rows, mask=rows < end, other=0).to(tl.int32)
    tl.store(slot_of_row + rows, slots, mask=rows < end)
    tl.store(token_of_row + rows, slots // TOP_K, mask=rows < end)
    tl.store(row_of_slot + slots, rows, mask=rows < end)


def sort_by_expert(expert_ids: Tensor, num_experts: int, num_rows: int, tile_rows: int) -> Rows:
    """`num_rows` is at least the count of ids that are not -1. The host waits for nothing."""
    # The remainder sends -1 to the end. A radix sort makes a pass for each byte of its keys.
    key_type = torch.uint8 if num_experts < 256 else torch.int32
    keys, slots = (expert_ids % (num_experts + 1)).to(key_type).flatten().sort(stable=True)
    experts = torch.arange(num_experts + 1, dtype=key_type, device=keys.device)
    bounds = torch.searchsorted(keys, experts, out_int32=True)
    # At worst, each expert's last tile holds one row.
    num_tiles = (num_rows + min(num_experts, num_rows) * (tile_rows - 1)) // tile_rows
    rows = Rows(
        slot_of_row=bounds.new_empty(num_rows),
        token_of_row=bounds.new_empty(num_rows),
        row_of_slot=bounds.new_full(expert_ids.shape, -1),
        bounds=bounds,
        tiles=bounds.new_empty(num_tiles, 3),
    )
    _index_kernel[(num_tiles,)](
        slots,
        *rows,
        TOP_K=expert_ids.shape[1],
        EXPERTS=num_experts,
        BLOCK_E=triton.next_power_of_2(num_experts),
        BLOCK_M=tile_rows,
        **FUSE,
    )
    return rows


@triton.jit
def find_tile(tiles: tl.tensor, COLUMNS: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple:
    """This program's expert, first row, end of rows, and column tile."""
    tiles_n = (COLUMNS + BLOCK_N - 1) // BLOCK_N
    tile_m, tile_n = place_tile(tl.program_id(0), tl.num_programs(0) // tiles_n, tiles_n)
    entry = tiles + 3 * tile_m
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2), tile_n


@triton.jit
def tile_rows(first: tl.tensor, end: tl.tensor, BLOCK_M: tl.constexpr) -> tuple:
    """A tile's rows, and which are real. The rest repeat the last, so that loads need no mask."""
    rows = first + tl.arange(0, BLOCK_M)
    return tl.minimum(rows, end - 1).to(tl.int64), rows < end


@triton.jit(do_not_specialize=["num_tokens"])
def _sum_kernel(
    values: tl.tensor,
    row_of_slot: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    real = tokens < num_tokens
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for choice in tl.static_range(TOP_K):
        rows = tl.load(row_of_slot + tokens * TOP_K + choice, mask=real, other=-1).to(tl.int64)
        used = (rows >= 0) & (columns < COLUMNS)
        total += tl.load(values + rows * COLUMNS + columns, mask=used, other=0.0).to(tl.float32)
    tl.store(out + tokens * COLUMNS + columns, total, mask=real & (columns < COLUMNS))


def sum_by_token(values: Tensor, rows: Rows) -> Tensor:
    """[R, n] -> [T, n], summed in fp32. A gather needs no atomics, so its bits never vary."""
    (num_tokens, top_k), columns = rows.row_of_slot.shape, values.shape[1]
    out = values.new_empty(num_tokens, columns)
    grid = triton.cdiv(num_tokens, _SUM_TOKENS), triton.cdiv(columns, _SUM_COLUMNS)
    sizes = num_tokens, top_k, columns, _SUM_TOKENS, _SUM_COLUMNS
    _sum_kernel[grid](values, rows.row_of_slot, out, *sizes, **FUSE)
    return out
