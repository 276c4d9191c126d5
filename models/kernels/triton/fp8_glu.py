"""The GLU and its backward pass, each fused with the FP8 cast of its result.

They serve a dense MLP, and with `Routed` the experts, whose GLU also applies the routing weight.
With row scales, each computes its result twice: first only for each row's largest magnitude.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshmoe.models.kernels.activations import GLU
from meshmoe.models.kernels.fp8 import precast
from meshmoe.models.kernels.fp8.cast import Fp8, Fp8Cast
from meshmoe.models.kernels.triton.common import FUSE, NO_SPILLS, inside
from meshmoe.models.kernels.triton.fp8_cast import (
    BLOCK,
    ROWS_PER_PROGRAM,
    empty_fp8,
    row_amax,
    scale_for,
    to_codes,
)
from meshmoe.models.kernels.triton.glu import activate_gate, activate_up


class Routed(NamedTuple):
    """The routing weights [T, K], and the tables of `ExpertRows` that find each row's."""

    weights: Tensor
    slot_of_row: Tensor
    tiles: Tensor


@triton.jit
def _store(
    x: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scale: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    stored: tl.tensor,
    mask: tl.tensor,
    C: tl.constexpr,
    BLOCKWISE: tl.constexpr,
) -> None:
    """Store 128 columns, from `first` on, of a result [R, C]: as values, as codes, or both."""
    if values is not None:
        tl.store(values + rows * C + columns, x, mask=mask)
    if codes is not None:
        scale = row_scale
        if BLOCKWISE:
            scale = scale_for(row_amax(x))
            tl.store(scales + rows * (C // BLOCK) + first // BLOCK, scale, mask=stored)
        tl.store(codes + rows * C + columns, to_codes(x, scale), mask=mask)


@triton.jit(do_not_specialize=["num_rows"])
def _glu_cast_kernel(
    hidden: tl.tensor,
    grad: tl.tensor,
    weights: tl.tensor,
    slot_of_row: tl.tensor,
    tiles: tl.tensor,
    active: tl.tensor,
    grad_hidden: tl.tensor,
    grad_weights: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    num_rows: int,
    PARTS: tl.constexpr,
    W: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Apply the GLU, and cast `active`. Given its `grad`, cast `grad_hidden` instead."""
    start = tl.program_id(0) * BLOCK_M
    rows = start.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None]
    stored = rows < num_rows
    used, weight = stored, tl.full((BLOCK_M, 1), 1.0, tl.float32)
    if tiles is not None:  # an expert's padding rows get zeros, which the wgrads read
        end = tl.load(tiles + 2 * (start // BLOCK) + 1)
        if start // BLOCK * BLOCK >= end:
            return
        used = rows < end
        slots = tl.load(slot_of_row + rows, mask=used, other=0)
        weight = tl.load(weights + slots, mask=used, other=0.0).to(tl.float32)
    amax, grad_weight = tl.zeros((BLOCK_M, 1), tl.float32), tl.zeros((BLOCK_M, 1), tl.float32)
    FIRST_SWEEP: tl.constexpr = 1 if BLOCKWISE or codes is None else 0
    for sweep in tl.static_range(FIRST_SWEEP, 2):
        scale = scale_for(amax)
        if sweep == 1 and FIRST_SWEEP == 0:
            tl.store(scales + rows, scale, mask=stored)
        for first in range(0, W, BLOCK):
            columns = first + tl.arange(0, BLOCK)[None, :]
            mask, loaded = stored & inside(columns, W, BLOCK), used & inside(columns, W, BLOCK)
            inputs = hidden + rows * (PARTS * W) + columns
            gate = tl.load(inputs, mask=loaded, other=0.0).to(tl.float32)
            value, by_gate = activate_gate(gate, ACTIVATION)
            by_up = tl.zeros_like(value)
            if PARTS == 2:
                up = tl.load(inputs + W, mask=loaded, other=0.0).to(tl.float32)
                up, up_derivative = activate_up(up, ACTIVATION)
                value, by_gate, by_up = value * up, by_gate * up, value * up_derivative
            if grad is None:
                if sweep == 0:
                    amax = tl.maximum(amax, row_amax(value * weight))
                else:
                    _store(
                        value * weight,
                        active,
                        codes,
                        scales,
                        scale,
                        rows,
                        columns,
                        first,
                        stored,
                        mask,
                        W,
                        BLOCKWISE,
                    )
            else:
                incoming = tl.load(grad + rows * W + columns, mask=loaded, other=0.0).to(tl.float32)
                by_gate, by_up = by_gate * (incoming * weight), by_up * (incoming * weight)
                if sweep == 0:
                    amax = tl.maximum(amax, row_amax(tl.maximum(tl.abs(by_gate), tl.abs(by_up))))
                else:
                    for part in tl.static_range(PARTS):
                        _store(
                            by_up if part else by_gate,
                            grad_hidden,
                            codes,
                            scales,
                            scale,
                            rows,
                            columns + part * W,
                            first + part * W,
                            stored,
                            mask,
                            PARTS * W,
                            BLOCKWISE,
                        )
                    if tiles is not None:
                        tl.store(active + rows * W + columns, value * weight, mask=mask)
                        grad_weight += tl.sum(incoming * value, 1, keep_dims=True)
    if grad_weights is not None:
        tl.store(grad_weights + slots, grad_weight, mask=used)


def _launch(
    hidden: Tensor,
    grad: Tensor | None,
    glu: GLU,
    cast: Fp8Cast | None,
    routed: Routed | None,
    outputs: tuple[Tensor | None, Tensor | None, Tensor | None],
) -> Fp8 | None:
    """Fill those of `active`, `grad_hidden` and `grad_weights` that are given. Return the cast."""
    (num_rows, size), blockwise = hidden.shape, cast is not None and cast.blockwise
    width = size // glu.parts
    shape = num_rows, width if grad is None else size
    quantized = None if cast is None else empty_fp8(hidden, shape, blockwise=blockwise)
    _glu_cast_kernel[(triton.cdiv(num_rows, ROWS_PER_PROGRAM),)](
        *(hidden, grad, *(routed or [None] * 3), *outputs, *(quantized or [None] * 2), num_rows),
        *(glu.parts, width, glu.activation, blockwise, ROWS_PER_PROGRAM),
        **NO_SPILLS | FUSE,
    )
    return quantized


def routed_glu(hidden: Tensor, glu: GLU, cast: Fp8Cast | None, routed: Routed) -> Tensor | Fp8:
    """Return the GLU's output times the routing weight: in FP8, or without a `cast` in bf16."""
    active = None if cast else hidden.new_empty(len(hidden), hidden.shape[1] // glu.parts)
    result = _launch(hidden, None, glu, cast, routed, (active, None, None)) or active
    assert result is not None
    return result


def routed_glu_backward(
    grad: Tensor, hidden: Tensor, glu: GLU, cast: Fp8Cast | None, routed: Routed
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `hidden`, whose cast is offered, and the weights, and `active`."""
    active, grad_hidden = torch.empty_like(grad), torch.empty_like(hidden)
    grad_weights = torch.zeros_like(routed.weights)
    quantized = _launch(hidden, grad, glu, cast, routed, (active, grad_hidden, grad_weights))
    if cast and quantized:
        precast.offer(grad_hidden, quantized, cast)
    return grad_hidden, grad_weights, active


def _dense(hidden: Tensor, grad: Tensor | None, glu: GLU, cast: Fp8Cast) -> Tensor:
    """Return a dense GLU's output, or given its `grad` the input's gradient, with its cast."""
    rows, width = hidden.reshape(-1, hidden.shape[-1]).contiguous(), hidden.shape[-1] // glu.parts
    if grad is None:
        out = hidden.new_empty(*hidden.shape[:-1], width)
        quantized = _launch(rows, None, glu, cast, None, (out, None, None))
    else:
        out = hidden.new_empty(hidden.shape)
        quantized = _launch(rows, grad.contiguous(), glu, cast, None, (None, out, None))
    assert quantized is not None
    precast.offer(out, quantized, cast)
    return out


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, glu: GLU, cast: Fp8Cast) -> Tensor:
        ctx.settings = glu, cast
        ctx.save_for_backward(hidden)
        return _dense(hidden, None, glu, cast)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _dense(ctx.saved_tensors[0], grad, *ctx.settings), None, None


def activate_and_cast(hidden: Tensor, glu: GLU, cast: Fp8Cast) -> Tensor:
    """Apply a dense MLP's GLU, and offer the casts of its output and of its input's gradient."""
    return _Activate.apply(hidden, glu, cast)
