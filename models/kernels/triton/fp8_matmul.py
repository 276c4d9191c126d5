"""The FP8 GEMM: dense or grouped, with row or block scales, and optionally gathering its rows.

Hopper's tensor cores sum FP8 products in about 14 bits. So, as in DeepSeek-V3, each 128 terms are
added to an fp32 accumulator, which is also where block scales are applied.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshmoe.models.kernels.fp8.cast import Fp8
from meshmoe.models.kernels.triton.common import FUSE, NO_SPILLS, gpu_of, inside
from meshmoe.models.kernels.triton.fp8_cast import BLOCK
from meshmoe.models.kernels.triton.tiles import place_tile


class RowTiles(NamedTuple):
    """The tiles of 128 rows of a grouped GEMM. One whose end is not past its start is skipped."""

    tiles: Tensor  # [n, 2]: the tile's expert, and the end of that expert's rows
    num_rows: int
    starts: Tensor | None = None  # [n]. None: the experts' rows are padded to whole tiles.
    slot_of_row: Tensor | None = None  # if given, row r is token slot_of_row[r] // top_k
    top_k: int = 1

    @classmethod
    def of_offsets(cls, offsets: Tensor, num_rows: int) -> "RowTiles":
        """Tile rows that are sorted by expert with no padding, without a host sync."""
        firsts = torch.cat([offsets.new_zeros(1), offsets[:-1]])
        counts = (offsets - firsts + BLOCK.value - 1) // BLOCK.value
        ends = counts.cumsum(0)
        tiles = torch.arange(num_rows // BLOCK.value + len(offsets), device=offsets.device)
        experts = torch.searchsorted(ends, tiles, right=True).clamp(max=len(offsets) - 1)
        starts = firsts[experts] + (tiles - (ends - counts)[experts]) * BLOCK.value
        return cls(torch.stack([experts.int(), offsets[experts]], 1), num_rows, starts.int())


@triton.jit(do_not_specialize=["num_rows", "tiles_m"])
def _fp8_matmul_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    starts: tl.tensor,
    slot_of_row: tl.tensor,
    num_rows: int,
    tiles_m: int,
    K: tl.constexpr,
    N: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCKWISE: tl.constexpr,
) -> None:
    """Compute one 128 x 128 tile of a @ b[expert].T."""
    TILES_N: tl.constexpr = (N + BLOCK - 1) // BLOCK
    tile_m, tile_n = place_tile(tl.program_id(0), tiles_m, TILES_N)
    expert, first, end = tl.cast(0, tl.int64), tile_m * BLOCK, num_rows
    if tiles is not None:
        expert, end = tl.load(tiles + 2 * tile_m).to(tl.int64), tl.load(tiles + 2 * tile_m + 1)
    if starts is not None:
        first = tl.load(starts + tile_m)
    if first >= end:
        return
    rows, columns = first + tl.arange(0, BLOCK), tile_n * BLOCK + tl.arange(0, BLOCK)
    # Past an edge, the last row or column is read again, and its results are not stored.
    sources, units = tl.minimum(rows, end - 1).to(tl.int64), tl.minimum(columns, N - 1)
    if slot_of_row is not None:
        sources = (tl.load(slot_of_row + sources) // K).to(tl.int64)
    depths = tl.arange(0, BLOCK)
    a_tile = a + sources[:, None] * DEPTH + depths[None, :]
    b_tile = b + (expert * N + units)[None, :] * DEPTH + depths[:, None]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, DEPTH, BLOCK):
        mask = inside(k + depths, DEPTH, BLOCK)
        left = tl.load(a_tile + k, mask=mask[None, :], other=0.0)
        right = tl.load(b_tile + k, mask=mask[:, None], other=0.0)
        if BLOCKWISE:
            BLOCKS: tl.constexpr = DEPTH // BLOCK
            scale = tl.load(a_scales + sources * BLOCKS + k // BLOCK)
            scale *= tl.load(b_scales + (expert * TILES_N + tile_n) * BLOCKS + k // BLOCK)
            total += tl.dot(left, right) * scale[:, None]
        else:
            total = tl.dot(left, right, total, max_num_imprecise_acc=BLOCK)
    if not BLOCKWISE:
        total *= tl.load(a_scales + sources)[:, None]
        total *= tl.load(b_scales + expert * N + units)[None, :]
    if bias is not None:
        total += tl.load(bias + expert * N + units).to(tl.float32)[None, :]
    stored = (rows < end)[:, None] & inside(columns, N, BLOCK)[None, :]
    tl.store(out + rows.to(tl.int64)[:, None] * N + columns[None, :], total, mask=stored)


def fp8_matmul(
    a: Fp8, b: Fp8, rows: RowTiles | None, *, blockwise: bool, bias: Tensor | None = None
) -> Tensor:
    """Return a @ b.T in bf16. With `rows`, b is a stack [E, N, K], and `bias` may be [E, N]."""
    columns, depth = b.codes.shape[-2:]
    tiles, num_rows, starts, slot_of_row, top_k = rows or (None, len(a.codes), None, None, 1)
    tiles_m = triton.cdiv(num_rows, BLOCK.value) if tiles is None else len(tiles)
    out = a.codes.new_empty(num_rows, columns, dtype=torch.bfloat16)
    _fp8_matmul_kernel[(tiles_m * triton.cdiv(columns, BLOCK.value),)](
        *(*a, *b, bias, out, tiles, starts, slot_of_row, num_rows, tiles_m),
        *(top_k, columns, depth, blockwise),
        num_warps=8,
        num_stages=4 if gpu_of(out.device).major in (9, 10) else 3,
        **NO_SPILLS | FUSE,
    )
    return out
