"""The grouped GEMMs next to the GLU: the up-projection, and the down-projection's dgrad.

As in SonicMoE (Guo et al., 2025), each gathers its tokens while it loads them, and applies the GLU
or its derivative in the epilogue. The routing weight multiplies the GLU's output and not the
down-projection's, so the backward pass needs neither that output nor a gathered copy of the tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshmoe.models.kernels.activations import SWIGLU_ALPHA, SWIGLU_LIMIT
from meshmoe.models.kernels.triton.common import FUSE, inside
from meshmoe.models.kernels.triton.sort import ExpertRows, count_row_tiles, slots_of_rows
from meshmoe.models.kernels.triton.tiles import Schedule, gather_tile, halves, load_tile, place_tile

_SLOTS_PER_PROGRAM = 1024
_ALPHA, _LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


@triton.jit
def activate_gate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple:
    """Return the activation and its derivative. The compiler drops a derivative that is unused."""
    if ACTIVATION == "silu":
        gate = tl.sigmoid(x)
        value = x * gate
        derivative = gate + value * (1 - gate)
    elif ACTIVATION == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # 1 / sqrt(2)
        value = x * gate
        derivative = gate + x * tl.exp(-0.5 * x * x) * 0.3989422804014327  # 1 / sqrt(2 pi)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        gate = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))  # 2 sqrt(2 / pi)
        value = x * gate
        derivative = gate + value * (1 - gate) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    elif ACTIVATION == "clamped_swiglu":
        clamped = tl.where(x > _LIMIT, _LIMIT, x)
        gate = tl.sigmoid(clamped * _ALPHA)
        value = clamped * gate
        derivative = tl.where(x < _LIMIT, gate + value * _ALPHA * (1 - gate), 0.0)
    elif ACTIVATION == "relu2":
        positive = tl.where(x < 0, 0.0, x)
        value = positive * positive
        derivative = 2 * positive
    else:
        tl.static_assert(ACTIVATION == "relu", "no kernel for this activation")
        value = tl.where(x < 0, 0.0, x)  # tl.maximum would hide a NaN
        derivative = tl.where(x > 0, 1.0, 0.0)
    return value, derivative


@triton.jit
def activate_up(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple:
    """Return what a GLU makes of its other input, and the derivative."""
    if ACTIVATION == "clamped_swiglu":
        value = tl.where(x > _LIMIT, _LIMIT, tl.where(x < -_LIMIT, -_LIMIT, x)) + 1
        derivative = tl.where(tl.abs(x) < _LIMIT, 1.0, 0.0)
    else:
        value = x
        derivative = 1.0
    return value, derivative


@triton.jit
def _epilogue_offsets(
    tile_m: tl.tensor,
    column: tl.tensor,
    W: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple:
    """Return the rows, columns and mask of STEP columns of a tile of [R, W]."""
    rows = tile_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = column + tl.arange(0, STEP)[None, :]
    return rows, columns, inside(columns, W, BLOCK_N)


@triton.jit
def _glu_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    w_in: tl.tensor,
    b_in: tl.tensor,
    hidden: tl.tensor,
    active: tl.tensor,
    slot_of_row: tl.tensor,
    bounds: tl.tensor,
    tiles: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    W: tl.constexpr,
    H: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Multiply gathered tokens by their expert's gate and up matrices, and apply the GLU.

    PARTS is 2 for a gated expert, and 1 for a plain MLP.
    """
    tiles_m, tiles_n = count_row_tiles(bounds, E, BLOCK_M), (W + BLOCK_N - 1) // BLOCK_N
    for index in range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0)):
        tile_m, tile_n = place_tile(index, tiles_m, tiles_n)
        expert, end = tl.load(tiles + 2 * tile_m), tl.load(tiles + 2 * tile_m + 1)
        slots, tokens = slots_of_rows(slot_of_row, tile_m * BLOCK_M, end, K, BLOCK_M)
        n = tile_n * BLOCK_N
        gate = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, H, BLOCK_K):
            a = gather_tile(x, tokens, k, H, BLOCK_K)
            b = load_tile(w_in, expert * PARTS, n, k, W, H, BLOCK_N, BLOCK_K)
            gate = tl.dot(a, b.T, gate, input_precision="ieee")
            if PARTS == 2:
                b = load_tile(w_in, expert * PARTS + 1, n, k, W, H, BLOCK_N, BLOCK_K)
                up = tl.dot(a, b.T, up, input_precision="ieee")

        if b_in is not None:
            units = n + tl.arange(0, BLOCK_N)[None, :]
            biases = b_in + expert * (PARTS * W) + units
            gate += tl.load(biases, mask=units < W, other=0.0).to(tl.float32)
            if PARTS == 2:
                up += tl.load(biases + W, mask=units < W, other=0.0).to(tl.float32)
        weight = tl.load(weights + slots, mask=slots >= 0, other=0.0).to(tl.float32)[:, None]
        gates, ups = halves(gate), halves(up)
        STEP: tl.constexpr = BLOCK_N // 2
        for part in tl.static_range(2):
            rows, columns, mask = _epilogue_offsets(
                tile_m, n + part * STEP, W, BLOCK_M, BLOCK_N, STEP
            )
            if hidden is not None:
                saved = hidden + rows * (PARTS * W) + columns
                tl.store(saved, gates[part], mask=mask)
                if PARTS == 2:
                    tl.store(saved + W, ups[part], mask=mask)
            if active is not None:
                value, _derivative = activate_gate(gates[part], ACTIVATION)
                if PARTS == 2:
                    value *= activate_up(ups[part], ACTIVATION)[0]
                tl.store(active + rows * W + columns, value * weight, mask=mask)


def glu(
    tokens: Tensor,
    weights: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    rows: ExpertRows,
    schedule: Schedule,
    activation: str,
    hidden: Tensor | None,
    active: Tensor | None,
) -> None:
    """Run the up-projection of tokens [T, H], and fill the outputs that are not None.

    `hidden` [R, W or 2W] gets the pre-activations, which the backward pass needs. `active` [R, W]
    gets the GLU's output times the routing weight, which is zero on padding rows.
    """
    tile, (num_experts, parts, width, hidden_size) = schedule.tiles.glu, w_in.shape
    _glu_kernel[schedule.grid(len(rows.tiles) * triton.cdiv(width, tile.n))](
        *(tokens, weights, schedule.operand(w_in.flatten(0, 1), tile.n, tile.k), b_in),
        *(hidden, active, rows.slot_of_row, rows.bounds, rows.tiles),
        *(num_experts, weights.shape[1], parts, width, hidden_size, activation),
        **tile.options(),
    )


@triton.jit
def _glu_backward_kernel(
    grad: tl.tensor,
    weights: tl.tensor,
    w_out: tl.tensor,
    hidden: tl.tensor,
    grad_hidden: tl.tensor,
    active: tl.tensor,
    partials: tl.tensor,
    slot_of_row: tl.tensor,
    bounds: tl.tensor,
    tiles: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    W: tl.constexpr,
    H: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute the down-projection's dgrad, and backpropagate it through the GLU."""
    tiles_m, tiles_n = count_row_tiles(bounds, E, BLOCK_M), (W + BLOCK_N - 1) // BLOCK_N
    for index in range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0)):
        tile_m, tile_n = place_tile(index, tiles_m, tiles_n)
        expert, end = tl.load(tiles + 2 * tile_m), tl.load(tiles + 2 * tile_m + 1)
        slots, tokens = slots_of_rows(slot_of_row, tile_m * BLOCK_M, end, K, BLOCK_M)
        n = tile_n * BLOCK_N
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, H, BLOCK_K):
            a = gather_tile(grad, tokens, k, H, BLOCK_K)
            b = load_tile(w_out, expert, k, n, H, W, BLOCK_K, BLOCK_N)
            total = tl.dot(a, b, total, input_precision="ieee")

        weight = tl.load(weights + slots, mask=slots >= 0, other=0.0).to(tl.float32)[:, None]
        grad_weight = tl.zeros((BLOCK_M,), tl.float32)
        left, right = halves(total)
        quarters = halves(left) + halves(right)
        STEP: tl.constexpr = BLOCK_N // 4
        for part in tl.static_range(4):
            rows, columns, mask = _epilogue_offsets(
                tile_m, n + part * STEP, W, BLOCK_M, BLOCK_N, STEP
            )
            offsets = rows * (PARTS * W) + columns
            gate = tl.load(hidden + offsets, mask=mask, other=0.0).to(tl.float32)
            value, derivative = activate_gate(gate, ACTIVATION)
            grad_active = quarters[part] * weight
            if PARTS == 2:
                up = tl.load(hidden + offsets + W, mask=mask, other=0.0).to(tl.float32)
                up, up_derivative = activate_up(up, ACTIVATION)
                tl.store(grad_hidden + offsets + W, grad_active * value * up_derivative, mask=mask)
                value *= up
                derivative *= up
            tl.store(grad_hidden + offsets, grad_active * derivative, mask=mask)
            tl.store(active + rows * W + columns, value * weight, mask=mask)
            grad_weight += tl.sum(quarters[part] * value, 1)
        tile_rows = tile_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        tl.store(partials + tile_rows * tiles_n + tile_n, grad_weight)


@triton.jit(do_not_specialize=["num_slots"])
def _routing_gradient_kernel(
    partials: tl.tensor,
    row_of_slot: tl.tensor,
    out: tl.tensor,
    num_slots: int,
    PARTIALS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum the column tiles' terms of each routing weight's gradient, back into slot order."""
    slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.load(row_of_slot + slots, mask=slots < num_slots, other=-1).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for index in range(PARTIALS):
        total += tl.load(partials + rows * PARTIALS + index, mask=rows >= 0, other=0.0)
    tl.store(out + slots, total, mask=slots < num_slots)


def glu_backward(
    grad: Tensor,
    weights: Tensor,
    w_out: Tensor,
    hidden: Tensor,
    rows: ExpertRows,
    schedule: Schedule,
    activation: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `hidden` and of the routing weights, and `active` recomputed.

    `grad` [T, H] is the gradient of the experts' output. The down-projection's wgrad needs
    `active`.
    """
    tile, (num_experts, hidden_size, width) = schedule.tiles.glu_backward, w_out.shape
    tiles_n = triton.cdiv(width, tile.n)
    grad_hidden, active = torch.empty_like(hidden), hidden.new_empty(len(hidden), width)
    # Each column tile writes one term of a routing weight's gradient.
    partials = hidden.new_empty(len(hidden), tiles_n, dtype=torch.float32)
    _glu_backward_kernel[schedule.grid(len(rows.tiles) * tiles_n)](
        *(grad, weights, schedule.operand(w_out, tile.k, tile.n), hidden, grad_hidden, active),
        *(partials, rows.slot_of_row, rows.bounds, rows.tiles),
        *(num_experts, weights.shape[1], hidden.shape[1] // width, width, hidden_size, activation),
        **tile.options(),
    )
    grad_weights, num_slots = torch.empty_like(weights), weights.numel()
    _routing_gradient_kernel[(triton.cdiv(num_slots, _SLOTS_PER_PROGRAM),)](
        partials, rows.row_of_slot, grad_weights, num_slots, tiles_n, _SLOTS_PER_PROGRAM, **FUSE
    )
    return grad_hidden, grad_weights, active
