"""RMSNorm (Zhang and Sennrich, 2019), alone or fused with the residual add, and LayerNorm."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.kernels.compiled import compiled, eager_kernel
from meshmoe.models.kernels.fp8.cast import Fp8Cast


class _RMSNorm(torch.autograd.Function):
    """For the CPU, where torch's RMSNorm is a chain of small operations that saves each result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x_fp32 = x.to(torch.promote_types(x.dtype, torch.float32))
        length = torch.linalg.vector_norm(x_fp32, dim=-1, keepdim=True)
        scale = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x_fp32 * scale).mul_(weight.to(x_fp32.dtype)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        grad, x_fp32, weight_fp32 = (t.to(scale.dtype).contiguous() for t in (grad, x, weight))
        # LayerNorm's one-pass kernel, with a mean of zero. It also takes the mean out of each
        # row's gradient, which is then put back.
        statistics, wanted = (torch.zeros_like(scale), scale), [True, True, False]
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x_fp32, weight.shape, *statistics, weight_fp32, None, wanted
        )
        grad_x += (grad @ weight_fp32)[..., None] * (scale / len(weight))
        return grad_x.to(x.dtype), grad_weight.to(weight.dtype), None


class _LayerNorm(torch.autograd.Function):
    """Computes LayerNorm in fp32, and saves its 16-bit input for the backward pass.

    torch's CPU kernel accumulates the weight and bias gradients in the input's dtype. In bf16, over
    4,096 rows, the bias gradient can then be off by a third.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out, mean, rstd = torch.native_layer_norm(
            x.float(), weight.shape, weight.float(), bias.float(), eps
        )
        ctx.save_for_backward(x, weight, bias, mean, rstd)
        return out.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, rstd = (saved.float() for saved in ctx.saved_tensors)
        grads = torch.ops.aten.native_layer_norm_backward(
            grad.float(), x, weight.shape, mean, rstd, weight, bias, ctx.needs_input_grad[:3]
        )
        return *grads, None  # autograd casts each to its input's dtype


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Apply LayerNorm (Ba et al., 2016) to the last dimension."""
    # The compiler's own backward pass accumulates in fp32.
    if x.is_cpu and x.element_size() == 2 and not torch.compiler.is_compiling():
        return _LayerNorm.apply(x, weight, bias, eps)
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, kernel: str = "torch", fp8: Fp8Cast | None = None
) -> Tensor:
    """Normalise the last dimension with the kernel of `kernels.norm`. Triton's fuses `fp8`."""
    kernel = eager_kernel(kernel)
    if kernel == "triton":
        from meshmoe.models.kernels.triton import norm

        return norm.rms_norm(x, weight, eps, fp8)
    if kernel == "compiled":
        return compiled(rms_norm)(x, weight, eps)
    if x.is_cpu and kernel != "plain":
        return _RMSNorm.apply(x, weight, eps)
    if weight.dtype != x.dtype:  # torch's fused kernel takes one dtype
        return (F.rms_norm(x, x.shape[-1:], None, eps) * weight).to(x.dtype)
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def rms_norm_without_weight(x: Tensor, eps: float, kernel: str = "torch") -> Tensor:
    """Normalise the last dimension, and scale it no further."""
    return rms_norm(x, x.new_ones(x.shape[-1]), eps, kernel)


def add_rms_norm(
    x: Tensor,
    update: Tensor,
    weight: Tensor,
    eps: float,
    kernel: str = "torch",
    fp8: Fp8Cast | None = None,
) -> tuple[Tensor, Tensor]:
    """Return x + update, and its norm."""
    kernel = eager_kernel(kernel)
    if kernel == "triton":
        from meshmoe.models.kernels.triton import norm

        return norm.add_rms_norm(x, update, weight, eps, fp8)
    if kernel == "compiled":
        return compiled(add_rms_norm)(x, update, weight, eps)
    summed = x + update
    return summed, rms_norm(summed, weight, eps)
