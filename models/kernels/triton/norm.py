"""RMSNorm (Zhang and Sennrich, 2019), fused with the residual add and the FP8 cast around it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshmoe.models.kernels.fp8 import precast
from meshmoe.models.kernels.fp8.cast import Fp8Cast
from meshmoe.models.kernels.triton.common import FUSE, gpu_of, row_tile, sum_partials
from meshmoe.models.kernels.triton.fp8_cast import BLOCK, empty_fp8, row_amax, scale_for, to_codes

_TILE_ELEMENTS = 4096
_ELEMENTS_PER_WARP = 512
_PROGRAMS_PER_MULTIPROCESSOR = 4  # in the backward pass, where each keeps a partial wgrad


@triton.jit(do_not_specialize=["num_rows"])
def _norm_kernel(
    x: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    summed: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    num_rows: int,
    x_stride: int,
    eps: float,
    BLOCKWISE: tl.constexpr,
    H: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Normalise rows of `x`, after adding `update` to them if it is given."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.arange(0, BLOCK_H)[None, :]
    offsets, mask = rows * H + columns, (rows < num_rows) & (columns < H)
    values = tl.load(x + rows * x_stride + columns, mask=mask, other=0.0).to(tl.float32)
    if update is not None:
        values += tl.load(update + offsets, mask=mask, other=0.0).to(tl.float32)
        # The backward pass sees the rounded sum, so the norm takes that too.
        rounded = values.to(summed.dtype.element_ty)
        tl.store(summed + offsets, rounded, mask=mask)
        values = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / H + eps)
    gain = tl.load(weight + columns, mask=columns < H, other=0.0).to(tl.float32)
    normed = (values * scale * gain).to(out.dtype.element_ty)
    tl.store(out + offsets, normed, mask=mask)
    if codes is not None:
        SCALES: tl.constexpr = BLOCK_H // BLOCK if BLOCKWISE else 1
        blocks = tl.reshape(normed.to(tl.float32), (BLOCK_M * SCALES, BLOCK_H // SCALES))
        block_scales = scale_for(row_amax(blocks))
        quantized = tl.reshape(to_codes(blocks, block_scales), (BLOCK_M, BLOCK_H))
        tl.store(codes + offsets, quantized, mask=mask)
        USED: tl.constexpr = H // BLOCK if BLOCKWISE else 1
        numbers = tl.arange(0, SCALES)[None, :]
        kept = (rows < num_rows) & (numbers < USED)
        tl.store(scales + rows * USED + numbers, tl.reshape(block_scales, (BLOCK_M, SCALES)), kept)


@triton.jit(do_not_specialize=["num_rows"])
def _norm_backward_kernel(
    grad: tl.tensor,
    grad_summed: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    partials: tl.tensor,
    num_rows: int,
    x_stride: int,
    eps: float,
    H: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Compute the input's gradient, and this program's partial sum of the weight's gradient."""
    columns = tl.arange(0, BLOCK_H)[None, :]
    gain = tl.load(weight + columns, mask=columns < H, other=0.0).to(tl.float32)
    grad_gain = tl.zeros((BLOCK_M, BLOCK_H), tl.float32)
    for first in range(tl.program_id(0) * BLOCK_M, num_rows, tl.num_programs(0) * BLOCK_M):
        rows = (first + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
        offsets, mask = rows * H + columns, (rows < num_rows) & (columns < H)
        values = tl.load(x + rows * x_stride + columns, mask=mask, other=0.0).to(tl.float32)
        grad_out = tl.load(grad + offsets, mask=mask, other=0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / H + eps)
        normed, grad_normed = values * scale, grad_out * gain
        grad_gain += tl.where(mask, grad_out * normed, 0.0)
        projection = tl.sum(grad_normed * normed, 1, keep_dims=True) / H
        result = (grad_normed - normed * projection) * scale
        if grad_summed is not None:
            result += tl.load(grad_summed + offsets, mask=mask, other=0.0).to(tl.float32)
        tl.store(grad_x + offsets, result, mask=mask)
    total = tl.sum(grad_gain, 0, keep_dims=True)
    tl.store(partials + tl.program_id(0) * H + columns, total, mask=columns < H)


def _as_rows(x: Tensor) -> Tensor:
    """View [..., H] as [rows, H] with unit column stride. A slice of columns is not copied."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _options(size: int) -> dict[str, int]:
    block_m, block_h = row_tile(size, _TILE_ELEMENTS)
    warps = min(16, block_m * block_h // _ELEMENTS_PER_WARP)
    return {"H": size, "BLOCK_M": block_m, "BLOCK_H": block_h, "num_warps": warps} | FUSE


class _RMSNorm(torch.autograd.Function):
    """Saves only the norm's input and weight. The backward pass recomputes the scale."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor | None, weight: Tensor, eps: float, fp8: Fp8Cast | None
    ) -> Any:
        rows, options, out = _as_rows(x), _options(len(weight)), x.new_empty(x.shape)
        summed = None if update is None else torch.empty_like(out)
        blockwise = fp8 is not None and fp8.blockwise
        quantized = fp8 and empty_fp8(x, rows.shape, blockwise=blockwise)
        _norm_kernel[(triton.cdiv(len(rows), options["BLOCK_M"]),)](
            *(rows, None if update is None else update.contiguous(), weight, summed, out),
            *(*(quantized or (None, None)), len(rows), rows.stride(0), eps, blockwise),
            **options,
        )
        if fp8 and quantized:
            precast.offer(out, quantized, fp8)
        ctx.eps = eps
        ctx.save_for_backward(x if summed is None else summed, weight)
        return out if summed is None else (out, summed)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_summed: Tensor | None = None) -> Any:
        x, weight = ctx.saved_tensors
        rows, options, grad_x = _as_rows(x), _options(len(weight)), x.new_empty(x.shape)
        max_programs = gpu_of(x.device).multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR
        programs = min(max_programs, triton.cdiv(len(rows), options["BLOCK_M"]))
        partials = x.new_empty(1, programs, len(weight), dtype=torch.float32)
        _norm_backward_kernel[(programs,)](
            *(grad.contiguous(), None if grad_summed is None else grad_summed.contiguous()),
            *(rows, weight, grad_x, partials, len(rows), rows.stride(0), ctx.eps),
            **options,
        )
        grad_update = None if grad_summed is None else grad_x
        return grad_x, grad_update, sum_partials(partials, weight.dtype)[0], None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float, fp8: Fp8Cast | None = None) -> Tensor:
    """Return the RMSNorm of x [..., H] over its last dimension."""
    return _RMSNorm.apply(x, None, weight, eps, fp8)


def add_rms_norm(
    x: Tensor, update: Tensor, weight: Tensor, eps: float, fp8: Fp8Cast | None = None
) -> tuple[Tensor, Tensor]:
    """Return x + update, and the RMSNorm of that sum."""
    normed, summed = _RMSNorm.apply(x, update, weight, eps, fp8)
    return summed, normed
