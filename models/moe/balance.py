"""The router's losses, as sums over tokens, and how they reach the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Each sequence's counts [B, E] -> the counts that it is judged by, [B or 1, E].
CountPool = Callable[[Tensor], Tensor]


def per_sequence(counts: Tensor) -> Tensor:
    return counts


def per_micro_batch(counts: Tensor) -> Tensor:
    return counts.sum(0, keepdim=True)


def count_choices(choices: Tensor, real: Tensor, num_experts: int) -> Tensor:
    """choices [B, S, K] -> each sequence's exact counts [B, E], without its padding."""
    ones = real[..., None].expand_as(choices).flatten(1).long()
    return choices.new_zeros(len(choices), num_experts).scatter_add_(1, choices.flatten(1), ones)


def balance_loss(probabilities: Tensor, counts: Tensor, real: Tensor) -> Tensor:
    """Sum over tokens of E x sum_e (expert e's share of the choices x the token's probability)."""
    shares = counts / counts.sum(-1, keepdim=True).clamp(min=1)
    return ((probabilities * real[..., None]).sum(1) * shares).sum() * counts.shape[-1]


def z_loss(logits: Tensor, real: Tensor) -> Tensor:
    return (logits.logsumexp(-1).square() * real).sum()


class _AttachLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activations: Tensor, loss: Tensor) -> Tensor:
        ctx.dtype = loss.dtype
        return activations.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=ctx.dtype)


def attach_loss(activations: Tensor, loss: Tensor) -> Tensor:
    """Return `activations`, such that a backward pass through them also descends `loss`.

    A loss handed back on the side would have no gradient under reentrant recompute.
    """
    return _AttachLoss.apply(activations, loss)
