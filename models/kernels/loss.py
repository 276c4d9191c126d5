"""The output product and the cross-entropy, a chunk of tokens at a time.

Each chunk's gradients are worked out while its logits are at hand, so no logits are kept.
"""

from typing import Any

import torch
from torch import Tensor

from models.kernels.gradient_sum import write_product

IGNORED_LABEL = -100

# Large enough that adding up the chunks' weight gradients costs little beside their products.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 512, 4096


def _sweep(
    x: Tensor, weight: Tensor, labels: Tensor, gradients: bool, scale: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The summed loss, and if wanted the gradients of `scale` times it by `x` and by `weight`."""
    wide = torch.promote_types(x.dtype, torch.float32)
    total = x.new_zeros((), dtype=torch.float64)
    size = _CPU_CHUNK if x.is_cpu else _ACCELERATOR_CHUNK
    space = x.new_empty(min(size, len(x)), len(weight))
    wide_space = space if x.dtype == wide else torch.empty_like(space, dtype=wide)
    if gradients:
        grad_x, grad_weight = torch.empty_like(x), torch.empty_like(weight, dtype=wide)
    for start in range(0, max(1, len(x)), size):
        rows, wanted = x[start : start + size], labels[start : start + size, None]
        counts, wanted = wanted != IGNORED_LABEL, wanted.clamp(min=0)
        logits = torch.mm(rows, weight.T, out=space[: len(rows)])
        log_odds = wide_space[: len(rows)].copy_(logits)  # no work where the two are one
        torch.log_softmax(log_odds, -1, out=log_odds)
        total -= log_odds.gather(1, wanted).where(counts, 0).sum()
        if not gradients:
            continue
        slope = log_odds.exp_().scatter_add_(1, wanted, -counts.to(wide))
        slope = logits.copy_(slope if scale is None else slope.mul_(scale))
        torch.mul(slope @ weight, counts, out=grad_x[start : start + size])
        write_product(grad_weight, slope.T, rows * counts, first=start == 0)
    return (total.to(wide), grad_x, grad_weight) if gradients else (total.to(wide),)


class _GradientsAtOnce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        total, grad_x, grad_weight = _sweep(x, weight, labels, True)
        ctx.save_for_backward(grad_x, grad_weight)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_x, grad_weight = ctx.saved_tensors
        dtype = grad_x.dtype
        return (grad_x.to(grad.dtype) * grad).to(dtype), (grad_weight * grad).to(dtype), None


class _GradientsLater(torch.autograd.Function):
    """Makes the logits twice. Without the loss scale, fp16 gradients would underflow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, labels)
        return _sweep(x, weight, labels, False)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, labels = ctx.saved_tensors
        _, grad_x, grad_weight = _sweep(x, weight, labels, True, grad)
        return grad_x, grad_weight.to(x.dtype), None


def summed_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """x [T, H], weight [V, H], labels [T] -> the sum over tokens whose label is not ignored."""
    at_once = torch.is_grad_enabled() and x.dtype != torch.float16
    return (_GradientsAtOnce if at_once else _GradientsLater).apply(x, weight, labels)
