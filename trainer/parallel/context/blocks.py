"""Attention over one block of keys, with the log-sum-exp by which blocks are merged.

Queries are [B, heads, S, D], keys and values [B, key-value heads, S', D], and a log-sum-exp is
[B, heads, S] in fp32. torch's public attention gives none, and its kernels give theirs no gradient.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshmoe.models.attention.kernels import FLASH, repeat_kv
from meshmoe.trainer import compat

_MOST_SCORES = 1 << 26  # at once, in the plain form


class Mask(NamedTuple):
    """Which keys each query sees: by default, all. A causal block is square."""

    causal: bool = False
    flipped: bool = False  # causal from the end, as at the far edge of a sliding window
    window: int | None = None  # with `causal`, and only for the flash kernels


def _fused(kernel: str, q: Tensor, k: Tensor) -> bool:
    if kernel == "cudnn":
        return min(q.shape[2], k.shape[2]) > 1
    return kernel != "torch" or q.is_cpu


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, kernel: str) -> tuple[Tensor, Tensor]:
    """Return the output and its log-sum-exp. The heads are already padded for `kernel`."""
    if mask.flipped:
        out, lse = attend(q.flip(2), k.flip(2), v.flip(2), mask._replace(flipped=False), kernel)
        return out.flip(2), lse.flip(2)
    if not _fused(kernel, q, k):
        return plain(q, k, v, mask.causal)
    if kernel in FLASH:
        return compat.flash(q, k, v, mask.causal, mask.window)
    if kernel == "cudnn":
        return compat.cudnn_attention(q, k, v, mask.causal)
    if kernel == "efficient":
        return compat.efficient_attention(q, *repeat_kv(q, k, v), mask.causal)
    return compat.cpu_flash(q, k, v, mask.causal)


def attend_backward(
    rows: Sequence[Tensor], k: Tensor, v: Tensor, mask: Mask, kernel: str
) -> tuple[Tensor, ...]:
    """Return the gradients of q, k and v. `out` and `lse` are those over all blocks."""
    if mask.flipped:
        rows, unflipped = [x.flip(2) for x in rows], mask._replace(flipped=False)
        grads = attend_backward(rows, k.flip(2), v.flip(2), unflipped, kernel)
        return tuple(x.flip(2) for x in grads)
    grad, q, out, lse = rows
    if not _fused(kernel, q, k):
        return plain_backward(grad, q, k, v, out, lse, mask.causal)
    lse = lse.contiguous()
    if kernel in FLASH:
        return compat.flash_backward(grad, q, k, v, out, lse, mask.causal, mask.window)
    if kernel == "cudnn":
        return compat.cudnn_attention_backward(grad, q, k, v, out, lse, mask.causal)
    if kernel == "efficient":
        grad_q, *repeated = compat.efficient_attention_backward(
            grad, q, *repeat_kv(q, k, v), out, lse, mask.causal
        )
        return grad_q, *(_grouped(x, k).sum(2) for x in repeated)
    return compat.cpu_flash_backward(grad, q, k, v, out, lse, mask.causal)


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    """[B, heads, ...] -> [B, key-value heads, queries of one, ...]"""
    return x.float().unflatten(1, (k.shape[1], -1))


def _scores(q: Tensor, k: Tensor, causal: bool) -> Iterator[tuple[slice, Tensor]]:
    """For some queries at a time."""
    count = max(1, _MOST_SCORES // (q.shape[:2].numel() * k.shape[2]))
    for first in range(0, q.shape[2], count):
        rows = slice(first, first + count)
        scores = _grouped(q[:, :, rows], k) @ k.float()[:, :, None].mT * q.shape[3] ** -0.5
        if causal:
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(first + 1)
            scores.masked_fill_(later, -torch.inf)
        yield rows, scores


def plain(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """For a block that no fused kernel takes, such as bf16 on a GPU before sm80."""
    out = q.new_empty(*q.shape[:3], v.shape[3])
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    for rows, scores in _scores(q, k, causal):
        out[:, :, rows] = (scores.softmax(-1) @ v.float()[:, :, None]).flatten(1, 2)
        lse[:, :, rows] = scores.logsumexp(-1).flatten(1, 2)
    return out, lse


def plain_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> tuple[Tensor, ...]:
    grad_q, grad_k, grad_v = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))
    for rows, scores in _scores(q, k, causal):
        own_grad, own_q, own_out, own_lse = (
            _grouped(x[:, :, rows], k) for x in (grad, q, out, lse)
        )
        weights = (scores - own_lse[..., None]).exp()
        slope = own_grad @ v.float()[:, :, None].mT - (own_grad * own_out).sum(-1, keepdim=True)
        slope *= weights * q.shape[3] ** -0.5
        grad_q[:, :, rows] = (slope @ k.float()[:, :, None]).flatten(1, 2)
        grad_k += (slope.mT @ own_q).sum(2)
        grad_v += (weights.mT @ own_grad).sum(2)
    return grad_q, grad_k, grad_v
