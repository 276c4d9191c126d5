"""The output product and the cross-entropy, a chunk of tokens at a time.

Each chunk's gradients are worked out while its logits are at hand, so no logits are kept.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshmoe.models.kernels.gradient_sum import write_product
from meshmoe.models.kernels.rehearsal import as_on_a_cpu
from meshmoe.models.kernels.sizes import loss_chunk

IGNORED_LABEL = -100


class VocabularyShare(NamedTuple):
    """The weight's first `rows` are those of the tokens from `first` on. The rest is padding."""

    first: int
    rows: int
    # From each token's log-sum-exp over this share to that over all. None: there is no other.
    join: Callable[[Tensor], Tensor] | None


def _normalise(logits: Tensor, share: VocabularyShare | None) -> None:
    if share is not None:
        logits[:, share.rows :] = -torch.inf
    if share is None or share.join is None:
        torch.log_softmax(logits, -1, out=logits)
    else:
        logits -= share.join(logits.logsumexp(-1))[:, None]


def _fused_chunk(
    logits: Tensor,
    labels: Tensor,
    share: VocabularyShare | None,
    gradients: bool,
    scale: Tensor | None,
) -> Tensor:
    """Return a chunk's summed loss. If `gradients`, overwrite the logits with theirs."""
    from meshmoe.models.kernels.triton import loss

    first, rows, join = share or (0, logits.shape[1], None)
    lse, label_logits = loss.logsumexp(logits, labels, first, rows)
    if join is not None:
        lse = join(lse)
    if gradients:
        loss.grad_logits_(logits, labels, first, rows, lse, scale, IGNORED_LABEL)
    here = (labels >= first) & (labels < first + rows)
    return (lse - label_logits).where(here, 0).sum()


def _sweep(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    share: VocabularyShare | None,
    kernel: str,
    gradients: bool,
    scale: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The summed loss, and if wanted the gradients of `scale` times it by `x` and by `weight`."""
    wide = torch.promote_types(x.dtype, torch.float32)
    total = x.new_zeros((), dtype=torch.float64)
    size = loss_chunk(on_cpu=as_on_a_cpu(x.device))
    space = x.new_empty(min(size, len(x)), len(weight))
    in_place = x.dtype == wide or kernel == "triton"
    wide_space = space if in_place else torch.empty_like(space, dtype=wide)
    if gradients:
        grad_x = torch.empty_like(x)
        grad_weight = weight.new_empty(weight.shape if weight.requires_grad else 0, dtype=wide)
    for start in range(0, max(1, len(x)), size):
        rows, wanted = x[start : start + size], labels[start : start + size, None]
        logits = torch.mm(rows, weight.T, out=space[: len(rows)])
        if kernel == "triton":
            total += _fused_chunk(logits, wanted.flatten().contiguous(), share, gradients, scale)
            if gradients:
                torch.mm(logits, weight, out=grad_x[start : start + size])
            if gradients and weight.requires_grad:
                write_product(grad_weight, logits.T, rows, first=start == 0)
            continue
        counts = here = wanted != IGNORED_LABEL
        if share is not None:
            wanted = wanted - share.first
            here = counts & (wanted >= 0) & (wanted < share.rows)
        wanted = wanted * here
        log_probs = wide_space[: len(rows)].copy_(logits)  # no work where the two are one
        _normalise(log_probs, share)
        total -= log_probs.gather(1, wanted).where(here, 0).sum()
        if not gradients:
            continue
        grad_logits = log_probs.exp_().scatter_add_(1, wanted, -here.to(wide))
        grad_logits = logits.copy_(grad_logits if scale is None else grad_logits.mul_(scale))
        torch.mul(grad_logits @ weight, counts, out=grad_x[start : start + size])
        if weight.requires_grad:
            write_product(grad_weight, grad_logits.T, rows * counts, first=start == 0)
    return (total.to(wide), grad_x, grad_weight) if gradients else (total.to(wide),)


class _GradientsAtOnce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, share: Any, kernel: str
    ) -> Tensor:
        total, grad_x, grad_weight = _sweep(x, weight, labels, share, kernel, True)
        ctx.save_for_backward(grad_x, grad_weight)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_weight = ctx.saved_tensors
        # Straight into the narrow type: a second wide copy of a large head would be the peak.
        by_weight = torch.mul(grad_weight, grad, out=grad_x.new_empty(grad_weight.shape))
        return (grad_x.to(grad.dtype) * grad).to(grad_x.dtype), by_weight, None, None, None


class _GradientsLater(torch.autograd.Function):
    """Makes the logits twice. Without the loss scale, fp16 gradients would underflow."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, share: Any, kernel: str
    ) -> Tensor:
        ctx.share, ctx.kernel = share, kernel
        ctx.save_for_backward(x, weight, labels)
        return _sweep(x, weight, labels, share, kernel, False)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, labels = ctx.saved_tensors
        _, grad_x, grad_weight = _sweep(x, weight, labels, ctx.share, ctx.kernel, True, grad)
        return grad_x, grad_weight.to(x.dtype), None, None, None


def summed_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    share: VocabularyShare | None = None,
    *,
    at_once: bool = True,
    kernel: str = "torch",
) -> Tensor:
    """x [T, H], weight [V, H], labels [T] -> the sum over tokens whose label is not ignored.

    Of a `share`: its term of that sum, and its term of the gradient by `x`.
    """
    at_once = at_once and torch.is_grad_enabled() and x.dtype != torch.float16
    function = _GradientsAtOnce if at_once else _GradientsLater
    return function.apply(x, weight, labels, share, kernel)
