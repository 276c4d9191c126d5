"""Attention over one block of keys and values, with the log-sum-exp needed to merge blocks.

Ring attention combines the outputs of several blocks by their log-sum-exp (`lse`), as
FlashAttention does within one kernel. `scaled_dot_product_attention` does not return it, and the
kernels that do return it give it no gradient. So this module calls the kernels' forward and
backward operators directly, and `ring.py` wraps them in an autograd function.

Queries are `[B, heads, S, D]`, keys and values `[B, kv_heads, S', D]`, and `lse` is `[B, heads, S]`
in fp32.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshmoe.models.attention.kernels import FLASH, repeat_kv
from meshmoe.trainer import compat

_MAX_SCORES = 1 << 26  # attention scores that the unfused fallback materialises at once
# On short blocks, the CPU kernel's backward pass is several times faster in fp32 than in 16 bits.
_MAX_UPCAST_QUERIES = 512


class Mask(NamedTuple):
    """Which of a block's keys each query attends to: by default, all. A causal block is square."""

    causal: bool = False
    flipped: bool = False  # with `causal`: the upper triangle, as at a sliding window's far edge
    window: int | None = None  # with `causal`: a sliding window. Only FlashAttention takes one.


def block_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, kernel: str
) -> tuple[Tensor, Tensor]:
    """Return the attention output and its `lse`. The head size is already padded for `kernel`."""
    if mask.flipped:  # reversing both sequences turns the upper triangle into the lower
        unflipped = mask._replace(flipped=False)
        out, lse = block_attention(q.flip(2), k.flip(2), v.flip(2), unflipped, kernel)
        return out.flip(2), lse.flip(2)
    if not _has_fused_kernel(kernel, q, k):
        return unfused_attention(q, k, v, mask.causal)
    if kernel in FLASH:
        return compat.flash(q, k, v, mask.causal, mask.window)
    if kernel == "cudnn":
        return compat.cudnn_attention(q, k, v, mask.causal)
    if kernel == "efficient":
        return compat.efficient_attention(q, *repeat_kv(q, k, v), mask.causal)
    return compat.cpu_flash(q, k, v, mask.causal)


def block_attention_backward(
    per_query: Sequence[Tensor], k: Tensor, v: Tensor, mask: Mask, kernel: str
) -> tuple[Tensor, ...]:
    """Return this block's contribution to the gradients of q, k and v.

    `per_query` is `(grad_out, q, out, lse)`, where `out` and `lse` are merged over all blocks.
    """
    if mask.flipped:
        per_query = [x.flip(2) for x in per_query]
        unflipped = mask._replace(flipped=False)
        grads = block_attention_backward(per_query, k.flip(2), v.flip(2), unflipped, kernel)
        return tuple(x.flip(2) for x in grads)
    grad_out, q, out, lse = per_query
    if not _has_fused_kernel(kernel, q, k):
        return unfused_attention_backward(grad_out, q, k, v, out, lse, mask.causal)
    lse = lse.contiguous()
    if kernel in FLASH:
        return compat.flash_backward(grad_out, q, k, v, out, lse, mask.causal, mask.window)
    if kernel == "cudnn":
        return compat.cudnn_attention_backward(grad_out, q, k, v, out, lse, mask.causal)
    if kernel == "efficient":
        # This kernel has no GQA, so repeat the KV heads and sum the gradients of the copies.
        grad_q, *grad_kv = compat.efficient_attention_backward(
            grad_out, q, *repeat_kv(q, k, v), out, lse, mask.causal
        )
        return grad_q, *(_by_kv_head(x, k).sum(2) for x in grad_kv)
    if q.shape[2] <= _MAX_UPCAST_QUERIES:
        grad_out, q, k, v, out = (x.float() for x in (grad_out, q, k, v, out))
    return compat.cpu_flash_backward(grad_out, q, k, v, out, lse, mask.causal)


def _has_fused_kernel(kernel: str, q: Tensor, k: Tensor) -> bool:
    if kernel == "cudnn":
        return min(q.shape[2], k.shape[2]) > 1
    return kernel != "torch" or q.is_cpu


def unfused_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Return the output and `lse` where no fused kernel can, as for bf16 on a GPU before sm80."""
    out = q.new_empty(*q.shape[:3], v.shape[3])
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    for rows, scores in _chunked_scores(q, k, causal):
        out[:, :, rows] = (scores.softmax(-1) @ v.float()[:, :, None]).flatten(1, 2)
        lse[:, :, rows] = scores.logsumexp(-1).flatten(1, 2)
    return out, lse


def unfused_attention_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> tuple[Tensor, ...]:
    """Return the fp32 gradients of q, k and v, recomputing the probabilities from `lse`."""
    grad_q, grad_k, grad_v = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))
    for rows, scores in _chunked_scores(q, k, causal):
        grad_rows, q_rows, out_rows, lse_rows = (
            _by_kv_head(x[:, :, rows], k) for x in (grad_out, q, out, lse)
        )
        probs = (scores - lse_rows[..., None]).exp()
        delta = (grad_rows * out_rows).sum(-1, keepdim=True)
        grad_scores = grad_rows @ v.float()[:, :, None].mT - delta
        grad_scores *= probs * q.shape[3] ** -0.5
        grad_q[:, :, rows] = (grad_scores @ k.float()[:, :, None]).flatten(1, 2)
        grad_k += (grad_scores.mT @ q_rows).sum(2)
        grad_v += (probs.mT @ grad_rows).sum(2)
    return grad_q, grad_k, grad_v


def _by_kv_head(x: Tensor, k: Tensor) -> Tensor:
    """Reshape `[B, heads, ...]` to `[B, kv_heads, heads / kv_heads, ...]`, in fp32."""
    return x.float().unflatten(1, (k.shape[1], -1))


def _chunked_scores(q: Tensor, k: Tensor, causal: bool) -> Iterator[tuple[slice, Tensor]]:
    """Yield chunks of the queries with their scaled, masked scores, grouped by KV head."""
    chunk_size = max(1, _MAX_SCORES // (q.shape[:2].numel() * k.shape[2]))
    for start in range(0, q.shape[2], chunk_size):
        rows = slice(start, start + chunk_size)
        scores = _by_kv_head(q[:, :, rows], k) @ k.float()[:, :, None].mT * q.shape[3] ** -0.5
        if causal:
            ones = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
            scores.masked_fill_(ones.triu(start + 1), -torch.inf)
        yield rows, scores
