"""Linear maps that keep no copy of their inputs or weights for the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.kernels.postponed import Postponed, WeightGradients


class _Joint(torch.autograd.Function):
    """Joins the weights again in the backward pass: a kept copy would outlive FSDP's freeing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, later: WeightGradients | None, *weights: Tensor) -> Tensor:
        ctx.later = later
        ctx.save_for_backward(x, *weights)
        return x @ _joined(weights).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        sizes = [len(weight) for weight in weights]

        def by_weights() -> Sequence[Tensor]:
            return (grad.flatten(0, -2).T @ x.flatten(0, -2)).split(sizes)

        if not any(ctx.needs_input_grad[2:]):
            return grad @ _joined(weights), None, *[None] * len(weights)
        gradients = by_weights() if ctx.later is None else ctx.later(by_weights)
        return grad @ _joined(weights), None, *gradients


def _joined(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(weights)) if len(weights) > 1 else weights[0]


def joint_linear(x: Tensor, *weights: Tensor, postponed: Postponed | None = None) -> Tensor:
    """x [..., H] through each weight [n, H] in one product. The results lie side by side."""
    if not (torch.is_grad_enabled() and any(one.requires_grad for one in (x, *weights))):
        return x @ _joined(weights).T  # dynamo would call `_Joint.forward` without its `ctx`
    # A compiled backward pass is one piece.
    now = postponed is None or torch.compiler.is_compiling()
    return _Joint.apply(x, None if now else WeightGradients(postponed, *weights), *weights)


class _Wide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.float() @ weight.float().T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad_weight = grad.flatten(0, -2).T @ x.flatten(0, -2).float()
        return (grad @ weight.float()).to(x.dtype), grad_weight.to(weight.dtype)


class _Fp32Output(torch.autograd.Function):
    """A 16-bit matmul that returns its fp32 accumulator. Only CUDA has one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        return grad @ weight, grad.T @ x


def fp32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` with an fp32 result that was never rounded to the precision of its inputs."""
    if x.dtype == torch.float32:
        return F.linear(x, weight.float())
    if x.is_cuda and x.dtype == weight.dtype and not torch.compiler.is_compiling():
        return _Fp32Output.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    return _Wide.apply(x, weight)
