"""The output product and the cross-entropy, a chunk of tokens at a time.

Each chunk's gradients are worked out while its logits are at hand, so no logits are kept.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

IGNORED_LABEL = -100

# Large enough that adding up the chunks' weight gradients costs little beside their products.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 512, 4096


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, training: bool) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        total = x.new_zeros((), dtype=torch.float64)
        if training:
            grad_x, grad_weight = torch.empty_like(x), torch.zeros_like(weight, dtype=wide)
        size = _CPU_CHUNK if x.is_cpu else _ACCELERATOR_CHUNK
        for start in range(0, len(x), size):
            rows, wanted = x[start : start + size], labels[start : start + size, None]
            counts, wanted = wanted != IGNORED_LABEL, wanted.clamp(min=0)
            log_odds = (rows @ weight.T).log_softmax(-1, dtype=wide)
            total -= log_odds.gather(1, wanted).where(counts, 0).sum()
            if training:
                slope = log_odds.exp_().scatter_add_(1, wanted, -counts.to(wide)).to(x.dtype)
                grad_x[start : start + size] = (slope @ weight) * counts
                grad_weight += slope.T @ (rows * counts)
        if training:
            ctx.save_for_backward(grad_x, grad_weight)
        return total.to(wide)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_weight = ctx.saved_tensors
        dtype = grad_x.dtype
        return (grad_x.to(grad.dtype) * grad).to(dtype), (grad_weight * grad).to(dtype), None, None


def summed_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """x [T, H], weight [V, H], labels [T] -> the sum over tokens whose label is not ignored."""
    if x.dtype == torch.float16:
        # Gradients made in the forward pass would miss the loss scale, and underflow without it.
        logits = (x @ weight.T).float()
        return F.cross_entropy(logits, labels, ignore_index=IGNORED_LABEL, reduction="sum")
    return _ChunkedLoss.apply(x, weight, labels, torch.is_grad_enabled())
