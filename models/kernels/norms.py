"""RMSNorm and rotary positions in few passes over memory. A compiler is given the plain forms."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


class _RMSNorm(torch.autograd.Function):
    """torch's has no CPU kernel: it is a chain of small operations, and keeps their results."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        scale = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (wide * scale).mul_(weight.to(wide.dtype)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        grad, wide_x, wide_weight = (t.to(scale.dtype).contiguous() for t in (grad, x, weight))
        # LayerNorm's one-pass kernel, with a mean of zero. It also takes the mean out of each
        # row's gradient, which is then put back.
        statistics, wanted = (torch.zeros_like(scale), scale), [True, True, False]
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, wide_x, weight.shape, *statistics, wide_weight, None, wanted
        )
        grad_x += (grad @ wide_weight)[..., None] * (scale / len(weight))
        return grad_x.to(x.dtype), grad_weight.to(weight.dtype), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.is_cpu and not torch.compiler.is_compiling():
        return _RMSNorm.apply(x, weight, eps)
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def plain_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Element i pairs with element i + D / 2. The first half of `sin` is negated."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    out = x * cos
    for half, other, part in zip(
        out.chunk(2, -1), x.chunk(2, -1)[::-1], sin.chunk(2, -1), strict=True
    ):
        half.addcmul_(other, part, value=direction)
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, -1), None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return (plain_rotate if torch.compiler.is_compiling() else _Rotate.apply)(x, cos, sin)
