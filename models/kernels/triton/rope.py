"""RoPE (Su et al., 2021), fused with the per-head RMSNorm (QK norm) before it.

Only the last dimension must be contiguous, so the kernels read slices of the fused QKV projection
and write slices of its gradient without a copy. A head's two halves, x1 and x2, are rotated to (x1
cos - x2 sin, x2 cos + x1 sin).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshmoe.models.kernels.triton.common import FUSE, gpu_of, row_tile, sum_partials

_TILE_ELEMENTS = 2048  # of each half of the heads
_PROGRAMS_PER_MULTIPROCESSOR = 4  # in the backward pass, where each keeps a partial wgrad


@triton.jit
def _head_offsets(
    rows: tl.tensor, length: int, strides: tl.tuple, HEADS: tl.constexpr
) -> tl.tensor:
    """Return where each row starts in [B, S, heads, D]. A row is one head of one token."""
    tokens = rows // HEADS
    batch, position, head = tokens // length, tokens % length, rows % HEADS
    return (
        batch.to(tl.int64) * strides[0]
        + position.to(tl.int64) * strides[1]
        + head.to(tl.int64) * strides[2]
    )


@triton.jit
def _load_halves(pointers: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tuple:
    first = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    return first, tl.load(pointers + HALF, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _load_angles(
    cos: tl.tensor, sin: tl.tensor, offsets: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> tuple:
    """Load the second halves of the tables: the first half of `sin` is stored negated."""
    cosine = tl.load(cos + offsets + HALF, mask=mask, other=0.0).to(tl.float32)
    return cosine, tl.load(sin + offsets + HALF, mask=mask, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["num_rows", "length", "num_positions"])
def _rope_kernel(
    x: tl.tensor,
    x_strides: tl.tuple,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    eps: float,
    num_rows: int,
    length: int,
    num_positions: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Apply RoPE to each head, after RMSNorm if `weight` is given."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.arange(0, BLOCK_D)[None, :]
    mask = (rows < num_rows) & (columns < HALF)
    x1, x2 = _load_halves(x + _head_offsets(rows, length, x_strides, HEADS) + columns, mask, HALF)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / (2 * HALF) + eps)
        gain1, gain2 = _load_halves(weight + columns, columns < HALF, HALF)
        x1, x2 = x1 * scale * gain1, x2 * scale * gain2
    angles = rows // HEADS % num_positions * (2 * HALF) + columns
    cosine, sine = _load_angles(cos, sin, angles, mask, HALF)
    pointers = out + rows.to(tl.int64) * (2 * HALF) + columns
    tl.store(pointers, x1 * cosine - x2 * sine, mask=mask)
    tl.store(pointers + HALF, x2 * cosine + x1 * sine, mask=mask)


@triton.jit(do_not_specialize=["num_rows", "length", "num_positions"])
def _rope_backward_kernel(
    grad: tl.tensor,
    grad_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    grad_x: tl.tensor,
    grad_x_strides: tl.tuple,
    partials: tl.tensor,
    eps: float,
    num_rows: int,
    length: int,
    num_positions: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Rotate the gradient back, and backpropagate it through the norm if `weight` is given."""
    columns = tl.arange(0, BLOCK_D)[None, :]
    grad_gain1 = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    grad_gain2 = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for first in range(tl.program_id(0) * BLOCK_M, num_rows, tl.num_programs(0) * BLOCK_M):
        rows = first + tl.arange(0, BLOCK_M)[:, None]
        mask = (rows < num_rows) & (columns < HALF)
        pointers = grad + _head_offsets(rows, length, grad_strides, HEADS) + columns
        out1, out2 = _load_halves(pointers, mask, HALF)
        angles = rows // HEADS % num_positions * (2 * HALF) + columns
        cosine, sine = _load_angles(cos, sin, angles, mask, HALF)
        grad1, grad2 = out1 * cosine + out2 * sine, out2 * cosine - out1 * sine
        if weight is not None:
            pointers = x + _head_offsets(rows, length, x_strides, HEADS) + columns
            x1, x2 = _load_halves(pointers, mask, HALF)
            scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / (2 * HALF) + eps)
            x1, x2 = x1 * scale, x2 * scale
            grad_gain1 += tl.where(mask, grad1 * x1, 0.0)
            grad_gain2 += tl.where(mask, grad2 * x2, 0.0)
            gain1, gain2 = _load_halves(weight + columns, columns < HALF, HALF)
            grad1, grad2 = grad1 * gain1, grad2 * gain2
            projection = tl.sum(grad1 * x1 + grad2 * x2, 1, keep_dims=True) / (2 * HALF)
            grad1, grad2 = (grad1 - x1 * projection) * scale, (grad2 - x2 * projection) * scale
        pointers = grad_x + _head_offsets(rows, length, grad_x_strides, HEADS) + columns
        tl.store(pointers, grad1, mask=mask)
        tl.store(pointers + HALF, grad2, mask=mask)
    if weight is not None:
        partial = partials + tl.program_id(0) * (2 * HALF) + columns
        tl.store(partial, tl.sum(grad_gain1, 0, keep_dims=True), mask=columns < HALF)
        tl.store(partial + HALF, tl.sum(grad_gain2, 0, keep_dims=True), mask=columns < HALF)


def _with_strides(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    if x.stride(-1) != 1:
        x = x.contiguous()
    return x, x.stride()[:3]


def _options(x: Tensor, cos: Tensor, eps: float) -> dict[str, Any]:
    batch, length, heads, size = x.shape
    block_m, block_d = row_tile(size // 2, _TILE_ELEMENTS)
    sizes = {"num_rows": batch * length * heads, "length": length, "HEADS": heads}
    sizes |= {"num_positions": cos.numel() // size, "HALF": size // 2}
    return sizes | {"eps": eps, "BLOCK_M": block_m, "BLOCK_D": block_d, "num_warps": 8} | FUSE


def _forward(x: Tensor, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    out, options = x.new_empty(x.shape), _options(x, cos, eps)
    grid = (triton.cdiv(options["num_rows"], options["BLOCK_M"]),)
    _rope_kernel[grid](*_with_strides(x), weight, cos, sin, out, **options)
    return out


def _backward(
    grad_x: Tensor,
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    eps: float,
    cos: Tensor,
    sin: Tensor,
) -> Tensor | None:
    """Fill `grad_x`, and return the weight's gradient. Only a norm needs `x`."""
    options = _options(grad, cos, eps)
    programs, partials = triton.cdiv(options["num_rows"], options["BLOCK_M"]), None
    if weight is not None:
        programs = min(programs, gpu_of(grad.device).multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR)
        partials = grad.new_empty(1, programs, len(weight), dtype=torch.float32)
    _rope_backward_kernel[(programs,)](
        *_with_strides(grad),
        *((None, None) if x is None else _with_strides(x)),
        *(weight, cos, sin, grad_x, grad_x.stride()[:3], partials),
        **options,
    )
    return None if weight is None or partials is None else sum_partials(partials, weight.dtype)[0]


class _NormRope(torch.autograd.Function):
    """Splits its input along the heads, and applies the norm and RoPE to the leading parts."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, heads: list[int], eps: float, cos: Tensor, sin: Tensor, *weights: Any
    ) -> tuple[Tensor, ...]:
        parts, normed = x.split(heads, 2), any(weight is not None for weight in weights)
        rotated = [
            _forward(part, w, eps, cos, sin) for part, w in zip(parts, weights, strict=False)
        ]
        ctx.shape, ctx.heads, ctx.eps = x.shape, heads, eps
        ctx.save_for_backward(x if normed else None, cos, sin, *weights)
        # A view would keep all of x alive, which only a norm's backward pass needs.
        values = [part if normed else part.contiguous() for part in parts[len(weights) :]]
        return *rotated, *values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, cos, sin, *weights = ctx.saved_tensors
        grad_x, grad_weights = grads[0].new_empty(ctx.shape), []
        for index, (grad_part, grad) in enumerate(
            zip(grad_x.split(ctx.heads, 2), grads, strict=True)
        ):
            if index < len(weights):
                part = None if x is None else x.split(ctx.heads, 2)[index]
                grad_weights.append(
                    _backward(grad_part, grad, part, weights[index], ctx.eps, cos, sin)
                )
            else:
                grad_part.copy_(grad)
        return grad_x, None, None, None, None, *grad_weights


def norm_rope(
    x: Tensor, heads: list[int], weights: list[Tensor | None], eps: float, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    """Split x [B, S, heads, D] into parts of `heads` heads, and apply QK norm and RoPE.

    Part i gets RoPE if `weights` has an entry i, after an RMSNorm if that entry is not None. A
    further part, the values, passes through unchanged.
    """
    return _NormRope.apply(x, heads, eps, cos.contiguous(), sin.contiguous(), *weights)
