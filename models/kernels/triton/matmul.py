"""Grouped GEMMs without a fused activation: each expert's rows times its matrix, and the wgrad."""

import triton
import triton.language as tl
from torch import Tensor

from meshmoe.models.kernels.triton.sort import ExpertRows, count_row_tiles, slots_of_rows
from meshmoe.models.kernels.triton.tiles import (
    Schedule,
    gather_tile,
    halves,
    load_tile,
    place_tile,
    tile_pointers,
)


@triton.jit
def _matmul_kernel(
    values: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    tiles: tl.tensor,
    E: tl.constexpr,
    DEPTH: tl.constexpr,
    N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Multiply each tile of rows by the matrix of the expert that it belongs to."""
    TMA: tl.constexpr = isinstance(out, tl.tensor_descriptor)
    tiles_m, tiles_n = count_row_tiles(bounds, E, BLOCK_M), (N + BLOCK_N - 1) // BLOCK_N
    # Flattened, the next tile's first loads run under this tile's epilogue.
    for index in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=TMA):
        tile_m, tile_n = place_tile(index, tiles_m, tiles_n)
        expert, n = tl.load(tiles + 2 * tile_m), tile_n * BLOCK_N
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, DEPTH, BLOCK_K):
            a = load_tile(values, tile_m, 0, k, BLOCK_M, DEPTH, BLOCK_M, BLOCK_K)
            if TRANSPOSED:
                b = load_tile(matrices, expert, n, k, N, DEPTH, BLOCK_N, BLOCK_K).T
            else:
                b = load_tile(matrices, expert, k, n, DEPTH, N, BLOCK_K, BLOCK_N)
            total = tl.dot(a, b, total, input_precision="ieee")
        if TMA:
            out.store([tile_m, 0, n], total.to(out.dtype).reshape(1, BLOCK_M, BLOCK_N))
        else:
            pointers, mask = tile_pointers(out, tile_m, 0, n, BLOCK_M, N, BLOCK_M, BLOCK_N)
            tl.store(pointers, total, mask=mask)


def grouped_matmul(
    values: Tensor, matrices: Tensor, rows: ExpertRows, schedule: Schedule, *, transposed: bool
) -> Tensor:
    """Multiply rows [R, a] by their experts' matrices [E, a, b], and return [R, b].

    If `transposed`, the matrices are stored as [E, b, a].
    """
    tile, (num_rows, depth) = schedule.tiles.matmul, values.shape
    columns = matrices.shape[1 if transposed else 2]
    out = values.new_empty(num_rows, columns)
    _matmul_kernel[schedule.grid(len(rows.tiles) * triton.cdiv(columns, tile.n))](
        schedule.operand(values.view(-1, tile.m, depth), tile.m, tile.k),
        schedule.operand(matrices, *((tile.n, tile.k) if transposed else (tile.k, tile.n))),
        schedule.operand(out.view(-1, tile.m, columns), tile.m, tile.n),
        *(rows.bounds, rows.tiles, len(matrices), depth, columns, transposed),
        **tile.options(),
    )
    return out


@triton.jit(do_not_specialize=["accumulate"])
def _wgrad_kernel(
    by_token: tl.tensor,
    by_row: tl.tensor,
    out: tl.tensor,
    slot_of_row: tl.tensor,
    bounds: tl.tensor,
    accumulate: int,
    E: tl.constexpr,
    K: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    TOKENS_LEFT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute each tile of an expert's weight gradient by reducing over that expert's rows."""
    tiles_m, tiles_n = (M + BLOCK_M - 1) // BLOCK_M, (N + BLOCK_N - 1) // BLOCK_N
    for index in range(tl.program_id(0), E * tiles_m * tiles_n, tl.num_programs(0)):
        # The interpreter's loop index is a Python integer.
        expert = tl.cast(index // (tiles_m * tiles_n), tl.int32)
        tile_m, tile_n = place_tile(index % (tiles_m * tiles_n), tiles_m, tiles_n)
        m, n, end = tile_m * BLOCK_M, tile_n * BLOCK_N, tl.load(bounds + 2 * expert + 1)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(tl.load(bounds + 2 * expert), end, BLOCK_K):
            _, tokens = slots_of_rows(slot_of_row, first, end, K, BLOCK_K)
            block = tl.cast(first // BLOCK_K, tl.int32)
            if TOKENS_LEFT:
                a = gather_tile(by_token, tokens, m, M, BLOCK_M)
                b = load_tile(by_row, block, 0, n, BLOCK_K, N, BLOCK_K, BLOCK_N)
            else:
                a = load_tile(by_row, block, 0, m, BLOCK_K, M, BLOCK_K, BLOCK_M)
                b = gather_tile(by_token, tokens, n, N, BLOCK_N)
            total = tl.dot(a.T, b, total, input_precision="ieee")
        left, right = halves(total)
        quarters = halves(left) + halves(right)
        for part in tl.static_range(4):
            column = n + part * (BLOCK_N // 4)
            if column < N:
                pointers, mask = tile_pointers(out, expert, m, column, M, N, BLOCK_M, BLOCK_N // 4)
                value = quarters[part]
                if accumulate:
                    value += tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
                tl.store(pointers, value, mask=mask)


def grouped_wgrad(
    out: Tensor,
    by_token: Tensor,
    by_row: Tensor,
    rows: ExpertRows,
    schedule: Schedule,
    *,
    tokens_left: bool,
    accumulate: bool,
) -> None:
    """Write each expert's weight gradient to `out` [E, a, b], or add it to what is there.

    `by_token` is gathered as it loads. With `tokens_left` it is [T, a] and `by_row` is [R, b].
    Otherwise it is [T, b] and `by_row` is [R, a]. An expert with no rows has a zero gradient.
    """
    tile, (num_experts, m, n) = schedule.tiles.wgrad, out.shape
    blocks = by_row.view(-1, tile.k, by_row.shape[1])
    _wgrad_kernel[schedule.grid(num_experts * triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n))](
        by_token,
        schedule.operand(blocks, tile.k, tile.n if tokens_left else tile.m),
        *(out, rows.slot_of_row, rows.bounds, int(accumulate)),
        *(num_experts, rows.row_of_slot.shape[1], m, n, tokens_left),
        **tile.options(),
    )
