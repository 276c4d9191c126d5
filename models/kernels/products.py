"""Linear maps that keep no copy of their inputs or weights for the backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


class _Joint(torch.autograd.Function):
    """Joins the weights again in the backward pass: a kept copy would outlive FSDP's freeing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, *weights)
        return x @ torch.cat(weights).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, *weights = ctx.saved_tensors
        grad_weights = grad.flatten(0, -2).T @ x.flatten(0, -2)
        return grad @ torch.cat(weights), *grad_weights.split([len(w) for w in weights])


def joint_linear(x: Tensor, *weights: Tensor) -> Tensor:
    """x [..., H] through each weight [n, H] in one product. The results lie side by side."""
    return _Joint.apply(x, *weights)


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


def fp32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` in fp32, whatever the precision of its inputs."""
    if x.dtype == torch.float32:
        return F.linear(x, weight.float())
    return _Wide.apply(x, weight)
