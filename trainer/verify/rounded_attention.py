"""Emulates the rounding of a fused low-precision attention kernel, with plain fp32 operations.

FlashAttention (Dao et al., 2022, algorithms 2 and 4) feeds its matmuls low-precision inputs and
accumulates in fp32. So it rounds the probabilities, the gradient of the scores and its results, and
its backward pass reads the rounded output. The reference cannot call the real kernel: a bug in it
would count as rounding error, and widen the bounds that are meant to catch it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from meshmoe.models.attention.kernels import repeat_kv
from meshmoe.models.attention.mixer import Documents
from meshmoe.models.vision.images import ImageBatch

_MAX_SCORES = 1 << 24  # attention scores that are materialised at once


def _probabilities(
    q: Tensor, k: Tensor, lookback: Tensor | None, sinks: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield chunks of the queries with the probabilities of their keys, and of their sinks.

    `lookback` is `[B or 1, S]`, and says how many earlier positions each query attends to.
    Without it, a query attends to every key.
    """
    positions = torch.arange(k.shape[2], device=q.device)
    chunk_size = max(1, _MAX_SCORES // k.shape[:3].numel())
    for start in range(0, q.shape[2], chunk_size):
        rows = slice(start, start + chunk_size)
        scores = q[:, :, rows] @ k.mT * q.shape[3] ** -0.5
        if lookback is not None:
            distance = positions[rows, None] - positions
            scores.masked_fill_(
                (distance < 0) | (distance > lookback[:, None, rows, None]), -torch.inf
            )
        column = sinks.float()[:, None, None].expand(*scores.shape[:3], 1)
        probabilities = torch.cat([scores, column], 3).softmax(-1)
        yield rows, probabilities[..., :-1], probabilities[..., -1:]


class _RoundedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, lookback: Tensor | None, sinks: Tensor
    ) -> Tensor:
        keys, values = (x.float() for x in repeat_kv(q, k, v))
        out = q.new_empty(*q.shape[:3], v.shape[3])
        for rows, probabilities, _ in _probabilities(q.float(), keys, lookback, sinks):
            out[:, :, rows] = probabilities.to(q.dtype).float() @ values
        ctx.save_for_backward(q, k, v, out, lookback, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lookback, sinks = ctx.saved_tensors
        dtype, kv_heads = q.dtype, k.shape[1]
        grad, q, k, v = (x.float() for x in (grad, q, *repeat_kv(q, k, v)))
        grad_q, grad_k, grad_v, grad_sinks = map(torch.zeros_like, (q, k, v, sinks.float()))
        delta = (grad * out).sum(-1, keepdim=True)
        for rows, probabilities, of_sinks in _probabilities(q, k, lookback, sinks):
            grad_sinks -= (of_sinks * delta[:, :, rows]).sum((0, 2, 3))
            grad_scores = probabilities * (grad[:, :, rows] @ v.mT - delta[:, :, rows])
            grad_scores = grad_scores.to(dtype).float() * q.shape[3] ** -0.5
            grad_q[:, :, rows] = grad_scores @ k
            grad_k += grad_scores.mT @ q[:, :, rows]
            grad_v += probabilities.to(dtype).float().mT @ grad[:, :, rows]
        # With GQA, each query head's term is rounded before the terms of its KV head are summed.
        grad_kv = (x.to(dtype).unflatten(1, (kv_heads, -1)).sum(2) for x in (grad_k, grad_v))
        return grad_q.to(dtype), *grad_kv, None, grad_sinks.to(sinks.dtype)


def rounded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    documents: Documents | None,
    kernel: str,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute causal attention with a fused kernel's rounding. This is an `AttentionCore`."""
    positions = torch.arange(q.shape[2], device=q.device)[None]
    lookback = positions if documents is None else documents.positions
    if window is not None:
        lookback = lookback.clamp(max=window - 1)
    if sinks is None:
        sinks = q.new_full(q.shape[1:2], -torch.inf)
    return _RoundedAttention.apply(q, k, v, lookback, sinks)


def rounded_vision_attention(
    q: Tensor, k: Tensor, v: Tensor, batch: ImageBatch, kernel: str
) -> Tensor:
    """Compute `attend_within_images` with a fused kernel's rounding."""
    no_sinks = q.new_full(q.shape[1:2], -torch.inf)
    images = zip(*(x.transpose(0, 1)[None].split(batch.lengths, 2) for x in (q, k, v)), strict=True)
    outs = [_RoundedAttention.apply(*qkv, None, no_sinks) for qkv in images]
    return torch.cat(outs, 2)[0].transpose(0, 1)
