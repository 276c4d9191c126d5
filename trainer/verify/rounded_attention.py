"""Attention in plain fp32 operations, rounded where a fused low-precision kernel must round.

FlashAttention (Dao et al., 2022, algorithms 2 and 4) feeds its matmuls low-precision inputs and
sums in fp32. So it rounds the probabilities, the scores' gradient and its results, and its backward
pass reads the rounded output. Calling such a kernel here would hide its faults in the bounds.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from meshmoe.models.attention.documents import Documents
from meshmoe.models.attention.kernels import repeat_kv

_MOST_SCORES = 1 << 24  # at once


def _probabilities(q: Tensor, k: Tensor, reach: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """For some queries at a time. `reach` [B or 1, S] is how far back each query sees."""
    positions = torch.arange(k.shape[2], device=q.device)
    count = max(1, _MOST_SCORES // k.shape[:3].numel())
    for first in range(0, q.shape[2], count):
        rows = slice(first, first + count)
        back = positions[rows, None] - positions
        hidden = (back < 0) | (back > reach[:, None, rows, None])
        scores = q[:, :, rows] @ k.mT * q.shape[3] ** -0.5
        yield rows, scores.masked_fill_(hidden, -torch.inf).softmax(-1)


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, reach: Tensor) -> Tensor:
        keys, values = (x.float() for x in repeat_kv(q, k, v))
        out = q.new_empty(*q.shape[:3], v.shape[3])
        for rows, probabilities in _probabilities(q.float(), keys, reach):
            out[:, :, rows] = probabilities.to(q.dtype).float() @ values
        ctx.save_for_backward(q, k, v, out, reach)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, reach = ctx.saved_tensors
        dtype, groups = q.dtype, k.shape[1]
        grad, q, k, v = (x.float() for x in (grad, q, *repeat_kv(q, k, v)))
        grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
        delta = (grad * out).sum(-1, keepdim=True)
        for rows, probabilities in _probabilities(q, k, reach):
            grad_scores = probabilities * (grad[:, :, rows] @ v.mT - delta[:, :, rows])
            grad_scores = grad_scores.to(dtype).float() * q.shape[3] ** -0.5
            grad_q[:, :, rows] = grad_scores @ k
            grad_k += grad_scores.mT @ q[:, :, rows]
            grad_v += probabilities.to(dtype).float().mT @ grad[:, :, rows]
        # Each query head's term is rounded before its group's are summed.
        by_group = (x.to(dtype).unflatten(1, (groups, -1)).sum(2) for x in (grad_k, grad_v))
        return grad_q.to(dtype), *by_group, None


def rounded_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, documents: Documents | None, kernel: str
) -> Tensor:
    """An `AttentionCore` that uses no attention kernel."""
    places = torch.arange(q.shape[2], device=q.device)[None]
    reach = places if documents is None else documents.positions
    return _Rounded.apply(q, k, v, reach if window is None else reach.clamp(max=window - 1))
