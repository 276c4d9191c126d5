"""Attention over one block of keys, with the log-sum-exp by which blocks are merged.

Queries are [B, heads, S, D], keys and values [B, key-value heads, S', D], and a log-sum-exp is
[B, heads, S] in fp32. torch's public attention gives none, and its kernels give theirs no gradient.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer import compat

_MOST_SCORES = 1 << 26  # at once, in the plain form


class Band(NamedTuple):
    """A sliding window, over queries and keys at these positions."""

    queries: Tensor
    keys: Tensor
    window: int


Sight = bool | Band  # True: the causal triangle. False: every key.


def attend(q: Tensor, k: Tensor, v: Tensor, sight: Sight) -> tuple[Tensor, Tensor]:
    if isinstance(sight, bool) and compat.has_flash(q):
        return compat.flash(q, k, v, sight)
    return plain(q, k, v, sight)


def attend_backward(
    rows: Sequence[Tensor], k: Tensor, v: Tensor, sight: Sight
) -> tuple[Tensor, ...]:
    """The gradients of q, k and v. `out` and `lse` are those over all blocks."""
    grad, q, out, lse = rows
    if isinstance(sight, bool) and compat.has_flash(q):
        return compat.flash_backward(grad, q, k, v, out, lse.contiguous(), sight)
    return plain_backward(grad, q, k, v, out, lse, sight)


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    """[B, heads, ...] -> [B, key-value heads, queries of one, ...]"""
    return x.float().unflatten(1, (k.shape[1], -1))


def _scores(q: Tensor, k: Tensor, sight: Sight) -> Iterator[tuple[slice, Tensor]]:
    """For some queries at a time."""
    count = max(1, _MOST_SCORES // (q.shape[:2].numel() * k.shape[2]))
    for first in range(0, q.shape[2], count):
        rows = slice(first, first + count)
        scores = _grouped(q[:, :, rows], k) @ k.float()[:, :, None].mT * q.shape[3] ** -0.5
        if isinstance(sight, Band):
            back = sight.queries[rows, None] - sight.keys
            scores.masked_fill_((back < 0) | (back >= sight.window), -torch.inf)
        elif sight:
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(first + 1)
            scores.masked_fill_(later, -torch.inf)
        yield rows, scores


def plain(q: Tensor, k: Tensor, v: Tensor, sight: Sight) -> tuple[Tensor, Tensor]:
    """For what a GPU's flash kernel does not take: fp32, odd head sizes, and a window."""
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    for rows, scores in _scores(q, k, sight):
        total = scores.logsumexp(-1, keepdim=True)
        weights = scores.softmax(-1).masked_fill_(total == -torch.inf, 0)  # it sees no key here
        out[:, :, rows] = (weights @ v.float()[:, :, None]).flatten(1, 2)
        lse[:, :, rows] = total[..., 0].flatten(1, 2)
    return out, lse


def plain_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, sight: Sight
) -> tuple[Tensor, ...]:
    grad_q, grad_k, grad_v = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))
    for rows, scores in _scores(q, k, sight):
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
