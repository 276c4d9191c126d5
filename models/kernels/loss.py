"""The output matmul fused with the cross-entropy, a chunk of tokens at a time.

Each chunk's gradients are computed while its logits exist, so the [T, V] logits are never held, as
in Liger Kernel's fused linear cross-entropy (Hsu et al., 2024). With the vocabulary sharded, ranks
exchange one log-sum-exp for each token, as in Megatron-LM (Shoeybi et al., 2019).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from meshmoe.models.kernels import rehearsal
from meshmoe.models.kernels.cpu.gemm import gemm
from meshmoe.models.kernels.sizes import loss_chunk
from meshmoe.models.kernels.wgrad import accumulate_matmul

IGNORED_LABEL = -100
# A column of these keeps the log-sum-exp finite on a rank whose rows are all padding.
_LOWEST = torch.finfo(torch.float32).min


class VocabShard(NamedTuple):
    """The local weight's first `rows` rows are the tokens from `first` on. The rest is padding."""

    first: int
    rows: int
    # Turns each token's local log-sum-exp into the global one. None: there is no other shard.
    reduce_lse: Callable[[Tensor], Tensor] | None


class Teacher(NamedTuple):
    """What distillation (Hinton et al., 2015) needs to compute a teacher's logits, by chunks.

    The loss is (1 - weight) x the cross-entropy + weight x temperature^2 x KL(teacher || student).
    """

    hidden: Tensor  # [T, its H]
    head: Tensor  # [local V, its H], the same shard of the vocabulary as the student's
    softcap: float | None
    temperature: float
    weight: float
    report: Callable[[Tensor, Tensor], None]  # takes the summed cross-entropy and KL divergence


class _Options(NamedTuple):
    """The arguments of the loss that are not tensors."""

    shard: VocabShard | None
    kernel: str
    softcap: float | None
    teacher: Teacher | None


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    """Bound the logits smoothly between -cap and cap, as Gemma 2 does (Gemma Team, 2024)."""
    return logits if cap is None else (logits / cap).tanh() * cap


def _soft_cap_(logits: Tensor, cap: float | None) -> Tensor | None:
    """Apply `soft_cap` in place, and return its derivative."""
    if cap is None:
        return None
    derivative = logits.div_(cap).tanh_().square().neg_().add_(1)
    logits.mul_(cap)
    return derivative


def _log_softmax_(logits: Tensor, shard: VocabShard | None) -> None:
    if shard is not None:
        logits[:, shard.rows :] = -torch.inf
    if shard is None or shard.reduce_lse is None:
        torch.log_softmax(logits, -1, out=logits)
    else:
        logits -= shard.reduce_lse(logits.logsumexp(-1))[:, None]


def _divergence(
    logits: Tensor, teacher: Teacher, chunk: slice, shard: VocabShard | None
) -> tuple[Tensor, Tensor]:
    """Return each token's KL divergence over the local vocabulary, and its gradient times T^2."""
    dtype, temperature = torch.promote_types(logits.dtype, torch.float32), teacher.temperature
    targets = soft_cap(gemm(teacher.hidden[chunk], teacher.head.T), teacher.softcap).to(dtype)
    targets, student = targets.div_(temperature), logits.to(dtype, copy=True).div_(temperature)
    _log_softmax_(targets, shard)
    _log_softmax_(student, shard)
    real = slice(None if shard is None else shard.rows)  # the padding is -inf in both
    log_ratios = targets[:, real] - student[:, real]
    divergence = log_ratios.mul_(targets.exp_()[:, real]).sum(1, keepdim=True)
    return divergence, student.exp_().sub_(targets).mul_(temperature)


def _triton_chunk(
    logits: Tensor, labels: Tensor, shard: VocabShard | None, gradients: bool, scale: Tensor | None
) -> Tensor:
    """Return a chunk's summed loss. If `gradients`, overwrite the logits with grad_logits."""
    from meshmoe.models.kernels.triton import loss

    first, rows, reduce_lse = shard or (0, logits.shape[1], None)
    lse, label_logits = loss.logsumexp(logits, labels, first, rows)
    if reduce_lse is not None:
        lse = reduce_lse(lse)
    if gradients:
        loss.grad_logits_(logits, labels, first, rows, lse, scale, IGNORED_LABEL)
    is_local = (labels >= first) & (labels < first + rows)
    return (lse - label_logits).where(is_local, 0).sum()


def _chunked_loss(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    options: _Options,
    gradients: bool,
    scale: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Return the summed loss and, if `gradients`, those of `scale` times it for x and weight."""
    shard, kernel, softcap, teacher = options
    full_dtype = torch.promote_types(x.dtype, torch.float32)
    total = x.new_zeros((), dtype=torch.float64)
    total_divergence = None if teacher is None else total.clone()
    lean = teacher is not None or not weight.requires_grad
    size = loss_chunk(on_cpu=rehearsal.takes_cpu_path(x.device), lean=lean)
    if gradients:
        grad_x = torch.empty_like(x)
        grad_weight = weight.new_empty(
            weight.shape if weight.requires_grad else 0, dtype=full_dtype
        )

    def add_chunk(start: int) -> None:
        """As a function, it frees one chunk's logits before the next chunk's are computed."""
        chunk = slice(start, start + size)
        rows, targets = x[chunk], labels[chunk, None]
        logits = gemm(rows, weight.T)
        cap_derivative = _soft_cap_(logits, softcap)
        if kernel == "triton":
            total.add_(
                _triton_chunk(logits, targets.flatten().contiguous(), shard, gradients, scale)
            )
            if gradients and cap_derivative is not None:
                logits.mul_(cap_derivative)
            if gradients:
                torch.mm(logits, weight, out=grad_x[chunk])
            if gradients and weight.requires_grad:
                accumulate_matmul(grad_weight, logits.T, rows, first=start == 0)
            return
        label_mask = is_local = targets != IGNORED_LABEL
        if shard is not None:
            targets = targets - shard.first
            is_local = label_mask & (targets >= 0) & (targets < shard.rows)
        targets = targets * is_local
        if teacher is not None and total_divergence is not None:
            divergence, grad_divergence = _divergence(logits, teacher, chunk, shard)
            total_divergence.add_(divergence.where(label_mask, 0).sum())
        log_probs = logits.to(full_dtype)
        _log_softmax_(log_probs, shard)
        total.sub_(log_probs.gather(1, targets).where(is_local, 0).sum())
        if not gradients:
            return
        grad_logits = log_probs.exp_().scatter_add_(1, targets, -is_local.to(full_dtype))
        if teacher is not None:
            grad_logits.lerp_(grad_divergence, teacher.weight)
            del grad_divergence
        if cap_derivative is not None:
            grad_logits.mul_(cap_derivative)
        grad_logits = logits.copy_(grad_logits if scale is None else grad_logits.mul_(scale))
        # Masking the [chunk, H] operands costs less than masking the [chunk, V] gradient.
        torch.mul(gemm(grad_logits, weight), label_mask, out=grad_x[chunk])
        if weight.requires_grad:
            accumulate_matmul(grad_weight, grad_logits.T, rows * label_mask, first=start == 0)

    for start in range(0, max(1, len(x)), size):
        add_chunk(start)
    if teacher is not None and total_divergence is not None:
        teacher.report(total, total_divergence)
        total = total.lerp(total_divergence * teacher.temperature**2, teacher.weight)
    return (total.to(full_dtype), grad_x, grad_weight) if gradients else (total.to(full_dtype),)


class _GradientsInForward(torch.autograd.Function):
    """Computes the logits once, and saves the gradients until the backward pass scales them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, options: _Options) -> Tensor:
        total, grad_x, grad_weight = _chunked_loss(x, weight, labels, options, True)
        ctx.save_for_backward(grad_x, grad_weight)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_weight = ctx.saved_tensors
        # Write straight to low precision: a second fp32 copy of a large head would set the peak.
        grad_weight = torch.mul(grad_weight, grad, out=grad_x.new_empty(grad_weight.shape))
        return (grad_x.to(grad.dtype) * grad).to(grad_x.dtype), grad_weight, None, None


class _GradientsInBackward(torch.autograd.Function):
    """Computes the logits again in the backward pass, when the loss scale is known."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, options: _Options) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(x, weight, labels)
        return _chunked_loss(x, weight, labels, options, False)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, labels = ctx.saved_tensors
        _, grad_x, grad_weight = _chunked_loss(x, weight, labels, ctx.options, True, grad)
        return grad_x, grad_weight.to(x.dtype), None, None


def summed_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    shard: VocabShard | None = None,
    *,
    grads_in_forward: bool = True,
    kernel: str = "torch",
    softcap: float | None = None,
    teacher: Teacher | None = None,
) -> Tensor:
    """Sum the cross-entropy of x [T, H] @ weight [V, H].T over the labels [T] that are not ignored.

    With a `shard`, the result and the gradient of `x` are partial sums over the tensor ranks.
    """
    # Prompts and images have no labels, and need no logits. On a GPU, finding them would sync.
    on_cpu = rehearsal.takes_cpu_path(x.device) and kernel != "triton"
    has_values = type(labels) is Tensor  # a rehearsal's tensors have none
    if on_cpu and has_values and (ignored := labels == IGNORED_LABEL).any():
        rows = (~ignored).nonzero()[:, 0]
        x, labels = x.index_select(0, rows), labels[rows]
        teacher = teacher and teacher._replace(hidden=teacher.hidden[rows])
    options = _Options(shard, kernel, softcap, teacher)
    # Without the loss scale, which only the backward pass knows, fp16 gradients would underflow.
    if grads_in_forward and torch.is_grad_enabled() and x.dtype != torch.float16:
        return _GradientsInForward.apply(x, weight, labels, options)
    return _GradientsInBackward.apply(x, weight, labels, options)


def token_log_probs(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    shard: VocabShard | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Return each label's log-probability [T] in fp32, or 0 where it is ignored.

    With a `shard`, it is also 0 where another rank holds the label, so the ranks' results sum to
    the global one. The backward pass computes each chunk's logits again.
    """
    first, rows, reduce_lse = shard or (0, len(weight), None)

    def of_chunk(x: Tensor, labels: Tensor) -> Tensor:
        logits = soft_cap(F.linear(x, weight[:rows]).float(), softcap)
        logits = F.pad(logits, (0, 1), value=_LOWEST)
        lse = logits.logsumexp(-1)
        if reduce_lse is not None:
            lse = reduce_lse(lse)
        is_local = (labels >= first) & (labels < first + rows)
        label_logits = logits.gather(1, (labels - first).where(is_local, 0)[:, None])[:, 0]
        return (label_logits - lse).where(is_local, 0)

    size = loss_chunk(on_cpu=rehearsal.takes_cpu_path(x.device), lean=True)
    chunks = zip(x.split(size), labels.split(size), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])
