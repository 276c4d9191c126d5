"""Grouped products: each expert's rows times its matrix, and the gradient of that matrix."""

import triton
import triton.language as tl
from torch import Tensor

from models.kernels.triton.permute import Rows, find_tile, tile_rows
from models.kernels.triton.tiles import TILES, inside, multiply, place_tile


@triton.jit
def _product_kernel(
    values: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIDE_E: tl.constexpr,
    STRIDE_K: tl.constexpr,
    STRIDE_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    expert, first, end, tile_n = find_tile(tiles, COLUMNS, BLOCK_N)
    if first >= end:
        return
    rows, real_rows = tile_rows(first, end, BLOCK_M)
    columns = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    real_columns = inside(columns, COLUMNS, BLOCK_N)
    column_starts = matrices + expert * STRIDE_E + columns.to(tl.int64) * STRIDE_N
    total = multiply(values + rows * DEPTH, column_starts, real_columns, DEPTH, STRIDE_K, BLOCK_K)
    real = real_rows[:, None] & real_columns[None, :]
    tl.store(out + rows[:, None] * COLUMNS + columns[None, :], total, mask=real)


def product(values: Tensor, matrices: Tensor, rows: Rows) -> Tensor:
    """[R, a] x [E, a, b] -> [R, b]. The matrices may be transposed."""
    tile = TILES[values.dtype].product
    _, depth, columns = matrices.shape
    out = values.new_empty(len(values), columns)
    _product_kernel[(len(rows.tiles) * triton.cdiv(columns, tile.n),)](
        values, matrices, out, rows.tiles, depth, columns, *matrices.stride(), **tile.options()
    )
    return out


@triton.jit
def _outer_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    token_of_row: tl.tensor,
    bounds: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    TOKENS_LEFT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tiles_m = (M + BLOCK_M - 1) // BLOCK_M
    tiles_n = (N + BLOCK_N - 1) // BLOCK_N
    expert = tl.program_id(0) // (tiles_m * tiles_n)
    tile_m, tile_n = place_tile(tl.program_id(0) % (tiles_m * tiles_n), tiles_m, tiles_n)
    m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    real_m, real_n = inside(m, M, BLOCK_M), inside(n, N, BLOCK_N)

    end = tl.load(bounds + expert + 1)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(tl.load(bounds + expert), end, BLOCK_K):
        rows = first + tl.arange(0, BLOCK_K)
        real = rows < end
        tokens = tl.load(token_of_row + rows, mask=real, other=0)
        left_rows = (tokens if TOKENS_LEFT else rows).to(tl.int64)
        right_rows = (rows if TOKENS_LEFT else tokens).to(tl.int64)
        a = tl.load(left + left_rows[None, :] * M + m, mask=real[None, :] & real_m, other=0.0)
        b = tl.load(right + right_rows[:, None] * N + n, mask=real[:, None] & real_n, other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(out + (expert.to(tl.int64) * M + m) * N + n, total, mask=real_m & real_n)


def outer(left: Tensor, right: Tensor, rows: Rows, *, tokens_left: bool) -> Tensor:
    """Each expert's sum of outer products, [E, a, b]; zeros for an expert with no rows.

    One side has a row a token, and is gathered: [T, a] and [R, b], or else [R, a] and [T, b].
    """
    tile = TILES[left.dtype].outer
    num_experts, m, n = len(rows.bounds) - 1, left.shape[1], right.shape[1]
    out = left.new_empty(num_experts, m, n)
    _outer_kernel[(num_experts * triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n),)](
        left, right, out, rows.token_of_row, rows.bounds, m, n, tokens_left, **tile.options()
    )
    return out
