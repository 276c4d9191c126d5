"""The router's auxiliary losses, and how they reach the backward pass.

Each is a sum over tokens, not a mean. `Router.route` weights them by their coefficients and scales
the total by `PassContext.aux_loss_scale`: the fp16 loss scale over the step's global token count.
So micro-batches and ranks simply add up, and no layout needs a correction factor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# From each sequence's tokens per expert [B, E] to the counts [B or 1, E] that its load-balancing
# loss uses. `model.moe.lbl_process_group` chooses which sequences are pooled.
CountPool = Callable[[Tensor], Tensor]


def per_sequence(counts: Tensor) -> Tensor:
    """Balance each sequence on its own, as DeepSeek-V3 does. No layout can change that."""
    return counts


def per_micro_batch(counts: Tensor) -> Tensor:
    """Balance the micro-batch's sequences together."""
    return counts.sum(0, keepdim=True)


def tokens_per_expert(choices: Tensor, token_mask: Tensor, num_experts: int) -> Tensor:
    """Count each sequence's choices, without its padding: [B, S, K] -> [B, E], int64."""
    ones = token_mask[..., None].expand_as(choices).flatten(1).long()
    return choices.new_zeros(len(choices), num_experts).scatter_add_(1, choices.flatten(1), ones)


def balance_loss(probabilities: Tensor, counts: Tensor, token_mask: Tensor) -> Tensor:
    """Return the load-balancing loss of Switch Transformer (Fedus et al., 2021), times the tokens.

    A token's term is E x sum_e f_e p_e, where f_e is the fraction of choices that went to expert e,
    and p_e is the token's probability for it. It is 1 when the load is even.
    """
    fractions = counts / counts.sum(-1, keepdim=True).clamp(min=1)
    return ((probabilities * token_mask[..., None]).sum(1) * fractions).sum() * counts.shape[-1]


def z_loss(logits: Tensor, token_mask: Tensor) -> Tensor:
    """Return the router z-loss of ST-MoE (Zoph et al., 2022), which keeps the logits small."""
    return (logits.logsumexp(-1).square() * token_mask).sum()


class _AttachLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activations: Tensor, loss: Tensor) -> Tensor:
        ctx.dtype = loss.dtype
        return activations.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=ctx.dtype)


def attach_loss(activations: Tensor, loss: Tensor) -> Tensor:
    """Return `activations`, such that a backward pass through them also backpropagates `loss`.

    Megatron's MoEAuxLossAutoScaler does the same. A loss that was returned on the side would have
    no gradient under reentrant checkpointing, or on a pipeline stage other than the last.
    """
    return _AttachLoss.apply(activations, loss)
