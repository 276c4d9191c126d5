"""Casts to e4m3 and back, and the steps of a cast that other kernels run on their own outputs.

A program takes a few rows, 128 columns at a time. With row scales it sweeps them twice: first for
each row's largest magnitude, and then, from the L2 cache, to cast.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshmoe.models.config.fp8 import FP8_BLOCK
from meshmoe.models.kernels.fp8.cast import E4M3, MIN_SCALE_EXPONENT, Fp8
from meshmoe.models.kernels.triton.common import NO_SPILLS, inside

BLOCK = tl.constexpr(FP8_BLOCK)
ROWS_PER_PROGRAM = 16
_MIN_EXPONENT = tl.constexpr(MIN_SCALE_EXPONENT)


def empty_fp8(like: Tensor, shape: tuple[int, ...], *, blockwise: bool, height: int = 1) -> Fp8:
    """Allocate codes of this shape, with a scale for each `height` rows."""
    grid = *shape[:-2], shape[-2] // height, shape[-1] // FP8_BLOCK if blockwise else 1
    return Fp8(like.new_empty(shape, dtype=E4M3), like.new_empty(grid, dtype=torch.float32))


@triton.jit
def scale_for(amax: tl.tensor) -> tl.tensor:
    """Return the smallest power of two that divides `amax` to 448 or less."""
    exponent = ((amax.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
    return (tl.maximum(exponent, _MIN_EXPONENT) << 23).to(tl.float32, bitcast=True)


@triton.jit
def to_codes(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Divide by a power of two, whose reciprocal is a subtraction of bits, and round to e4m3."""
    reciprocal = (0x7F000000 - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    return (x * reciprocal).to(tl.float8e4nv)


@triton.jit
def row_amax(x: tl.tensor) -> tl.tensor:
    """Return the largest magnitude in each row of a tile, [rows, 1]."""
    return tl.max(tl.abs(x), 1, keep_dims=True)


@triton.jit(do_not_specialize=["num_rows"])
def _cast_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    num_rows: int,
    matrix_stride: int,
    row_stride: int,
    column_stride: int,
    C: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    SQUARE: tl.constexpr,
    GIVEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Cast BLOCK_M rows of one matrix. If SQUARE they share scales. If GIVEN, those are read."""
    matrix, tile = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64)
    rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    in_range, columns = rows < num_rows, tl.arange(0, BLOCK)[None, :]
    source = x + matrix * matrix_stride + rows * row_stride
    target = codes + (matrix * num_rows + rows) * C
    if SQUARE:
        own_scales = scales + (matrix * tl.num_programs(0) + tile) * (C // BLOCK)
    else:
        own_scales = scales + (matrix * num_rows + rows) * (C // BLOCK if BLOCKWISE else 1)
    if not BLOCKWISE:
        if GIVEN:
            scale = tl.load(own_scales, mask=in_range, other=1.0)
        else:
            amax = tl.zeros((BLOCK_M, 1), tl.float32)
            for first in range(0, C, BLOCK):
                mask = in_range & inside(first + columns, C, BLOCK)
                values = tl.load(source + (first + columns) * column_stride, mask=mask, other=0.0)
                amax = tl.maximum(amax, row_amax(values.to(tl.float32)))
            scale = scale_for(amax)
            tl.store(own_scales, scale, mask=in_range)
    for first in range(0, C, BLOCK):
        mask = in_range & inside(first + columns, C, BLOCK)
        values = tl.load(source + (first + columns) * column_stride, mask=mask, other=0.0)
        values = values.to(tl.float32)
        if BLOCKWISE:
            block_scales = own_scales + first // BLOCK
            if GIVEN and SQUARE:
                scale = tl.load(block_scales)
            elif GIVEN:
                scale = tl.load(block_scales, mask=in_range, other=1.0)
            elif SQUARE:
                scale = scale_for(tl.max(tl.abs(values)))
                tl.store(block_scales, scale)
            else:
                scale = scale_for(row_amax(values))
                tl.store(block_scales, scale, mask=in_range)
        tl.store(target + first + columns, to_codes(values, scale), mask=mask)


def cast(x: Tensor, scales: Tensor | None, *, blockwise: bool, is_weight: bool) -> Fp8:
    """Cast a padded matrix or a stack of them, with any strides. `scales` may be given."""
    square = blockwise and is_weight
    out = empty_fp8(x, x.shape, blockwise=blockwise, height=FP8_BLOCK if square else 1)
    if scales is not None:
        out = out._replace(scales=scales.contiguous())
    stack = x if x.ndim == 3 else x[None]
    # A transposed weight is read along its rows, so a program needs many of them.
    block_m = FP8_BLOCK if square or stack.stride(2) != 1 else ROWS_PER_PROGRAM
    if x.numel():
        _cast_kernel[triton.cdiv(stack.shape[1], block_m), len(stack)](
            *(stack, *out, stack.shape[1], *stack.stride(), stack.shape[2]),
            *(blockwise, square, scales is not None, block_m),
            num_warps=8 if block_m == FP8_BLOCK else 4,
            **NO_SPILLS,
        )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _dequantize_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    C: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Multiply rows of codes by their SCALES scales."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    for first in range(0, C, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        mask = (rows < num_rows) & inside(columns, C, BLOCK)
        scale = tl.load(scales + rows * SCALES + first // BLOCK % SCALES, mask=rows < num_rows)
        values = tl.load(codes + rows * C + columns, mask=mask).to(tl.float32)
        tl.store(out + rows * C + columns, values * scale, mask=mask)


def dequantize(rows: Fp8, dtype: torch.dtype) -> Tensor:
    """Return the values of quantised activations."""
    out, (count, size) = torch.empty_like(rows.codes, dtype=dtype), rows.codes.shape
    if count:
        _dequantize_kernel[(triton.cdiv(count, ROWS_PER_PROGRAM),)](
            *rows, out, count, size, rows.scales.shape[1], ROWS_PER_PROGRAM
        )
    return out
