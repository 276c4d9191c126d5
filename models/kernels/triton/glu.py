"""The products on either side of the GLU: they gather as they load, and end with the GLU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.kernels.triton.permute import Rows, find_tile, tile_rows
from models.kernels.triton.tiles import TILES, inside, multiply


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple:
    """The value and the slope. The compiler drops a slope that is not used."""
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
        value = x * share
        slope = share + value * (1 - share)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # 1 / sqrt(2)
        value = x * share
        slope = share + x * tl.exp(-0.5 * x * x) * 0.3989422804014327  # 1 / sqrt(2 pi)
    else:
        tl.static_assert(ACTIVATION == "relu", "no kernel for this activation")
        value = tl.where(x < 0, 0.0, x)  # tl.maximum would hide a NaN
        slope = tl.where(x > 0, 1.0, 0.0)
    return value, slope


@triton.jit
def _halves(block: tl.tensor) -> tuple:
    """The left and the right half of the columns."""
    pairs = tl.reshape(block, (block.shape[0], 2, block.shape[1] // 2))
    left, right = tl.split(tl.permute(pairs, (0, 2, 1)))
    return left, right


@triton.jit
def _glu_kernel(
    tokens: tl.tensor,
    weights: tl.tensor,
    w_in: tl.tensor,
    hidden: tl.tensor,
    active: tl.tensor,
    slot_of_row: tl.tensor,
    token_of_row: tl.tensor,
    tiles: tl.tensor,
    PARTS: tl.constexpr,
    W: tl.constexpr,
    H: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    expert, first, end, tile_n = find_tile(tiles, PARTS * W, BLOCK_N)
    if first >= end:
        return
    rows, real_rows = tile_rows(first, end, BLOCK_M)
    row_starts = tokens + tl.load(token_of_row + rows).to(tl.int64) * H
    # Gate and up columns alternate: one wide product, which leaves each pair in one thread.
    mixed = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    column_starts = w_in + ((expert * PARTS + mixed % PARTS) * W + mixed // PARTS) * H
    total = multiply(row_starts, column_starts, inside(mixed, PARTS * W, BLOCK_N), H, 1, BLOCK_K)

    weight = tl.load(weights + tl.load(slot_of_row + rows)).to(tl.float32)[:, None]
    written = first.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None]
    halves = _halves(total)  # one at a time, to spare registers
    STEP: tl.constexpr = BLOCK_N // 2 // PARTS
    for index in tl.static_range(2):
        gate = halves[index]
        if PARTS == 2:
            gate, up = tl.split(tl.reshape(gate, (BLOCK_M, STEP, 2)))
        some = (2 * tile_n + index) * STEP + tl.arange(0, STEP)[None, :]
        real = real_rows[:, None] & inside(some, W, 2 * STEP)
        if hidden is not None:
            kept = hidden + written * (PARTS * W) + some
            tl.store(kept, gate, mask=real)
            if PARTS == 2:
                tl.store(kept + W, up, mask=real)
        value, _ = _activate(gate, ACTIVATION)
        if PARTS == 2:
            value *= up
        tl.store(active + written * W + some, value * weight, mask=real)


def glu(
    tokens: Tensor, weights: Tensor, w_in: Tensor, rows: Rows, activation: str, keep: bool
) -> tuple[Tensor | None, Tensor]:
    """The first product [R, 1 or 2 x W], if `keep`; and its GLU times the routing weight [R, W]."""
    tile = TILES[tokens.dtype].glu
    num_rows, (_, parts, width, hidden_size) = len(rows.slot_of_row), w_in.shape
    hidden = tokens.new_empty(num_rows, parts * width) if keep else None
    active = tokens.new_empty(num_rows, width)
    _glu_kernel[(len(rows.tiles) * triton.cdiv(parts * width, tile.n),)](
        *(tokens, weights, w_in, hidden, active),
        *(rows.slot_of_row, rows.token_of_row, rows.tiles),
        *(parts, width, hidden_size, activation),
        **tile.options(),
    )
    return hidden, active


@triton.jit(do_not_specialize=["num_slots"])
def _glu_backward_kernel(
    grad: tl.tensor,
    weights: tl.tensor,
    w_out: tl.tensor,
    hidden: tl.tensor,
    grad_hidden: tl.tensor,
    active: tl.tensor,
    shares: tl.tensor,
    slot_of_row: tl.tensor,
    token_of_row: tl.tensor,
    tiles: tl.tensor,
    num_slots: int,
    PARTS: tl.constexpr,
    W: tl.constexpr,
    H: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    expert, first, end, tile_n = find_tile(tiles, W, BLOCK_N)
    if first >= end:
        return
    rows, real_rows = tile_rows(first, end, BLOCK_M)
    row_starts = grad + tl.load(token_of_row + rows).to(tl.int64) * H
    columns = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    real_columns = inside(columns, W, BLOCK_N)
    total = multiply(row_starts, w_out + expert * H * W + columns, real_columns, H, W, BLOCK_K)

    slots = tl.load(slot_of_row + rows)
    weight = tl.load(weights + slots).to(tl.float32)[:, None]
    written = first.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None]
    share = tl.zeros((BLOCK_M,), tl.float32)
    # A quarter of the columns at a time: the whole tile's operands overflow the registers.
    low, high = _halves(total)
    quarters = _halves(low) + _halves(high)
    for index in tl.static_range(4):
        some = tile_n * BLOCK_N + index * (BLOCK_N // 4) + tl.arange(0, BLOCK_N // 4)[None, :]
        real = real_rows[:, None] & inside(some, W, BLOCK_N)
        place = written * (PARTS * W) + some
        gate = tl.load(hidden + place, mask=real, other=0.0).to(tl.float32)
        value, slope = _activate(gate, ACTIVATION)
        grad_active = quarters[index] * weight
        if PARTS == 2:
            up = tl.load(hidden + place + W, mask=real, other=0.0).to(tl.float32)
            tl.store(grad_hidden + place + W, grad_active * value, mask=real)
            value *= up
            slope *= up
        tl.store(grad_hidden + place, grad_active * slope, mask=real)
        tl.store(active + written * W + some, value * weight, mask=real)
        share += tl.sum(quarters[index] * value, 1)
    tl.store(shares + tile_n.to(tl.int64) * num_slots + slots, share, mask=real_rows)


def glu_backward(
    grad: Tensor, weights: Tensor, w_out: Tensor, hidden: Tensor, rows: Rows, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """From the output's gradient [T, H]: those of `hidden` and `weights`, and the GLU once more."""
    tile = TILES[grad.dtype].glu_backward
    _, hidden_size, width = w_out.shape
    tiles_n = triton.cdiv(width, tile.n)
    grad_hidden, active = torch.empty_like(hidden), hidden.new_empty(len(hidden), width)
    # Each column tile writes its own share of a routing weight's gradient: no atomics.
    shares = weights.new_zeros(tiles_n, *weights.shape, dtype=torch.float32)
    _glu_backward_kernel[(len(rows.tiles) * tiles_n,)](
        *(grad, weights, w_out, hidden, grad_hidden, active, shares),
        *(rows.slot_of_row, rows.token_of_row, rows.tiles, weights.numel()),
        *(hidden.shape[1] // width, width, hidden_size, activation),
        **tile.options(),
    )
    return grad_hidden, shares.sum(0).to(weights.dtype), active
