"""Causal attention on a CPU that skips the masked half of the scores.

torch's FlashAttention for the CPU skips only blocks of 512 keys, so on a short sequence it computes
nearly all of them. Here each block of queries is given only the keys that it can see.
"""

from typing import Any

import torch
from torch import Tensor

_QUERIES = 64  # in a block
_SHORTEST, _LONGEST = 192, 1024  # the sequences on which this is faster
_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def _blocks(q: Tensor) -> list[tuple[slice, slice, Tensor]]:
    """Return each block's queries, keys and mask."""
    length = q.shape[2]
    mask = q.new_full((length, length), -torch.inf).triu_(1)
    rows = [slice(start, start + _QUERIES) for start in range(0, length, _QUERIES)]
    return [(queries, slice(queries.stop), mask[queries, : queries.stop]) for queries in rows]


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, heads, length, size = q.shape
        out = q.new_empty(batch, length, heads, size).transpose(1, 2)
        lse = q.new_empty(batch, length, heads).transpose(1, 2)
        for queries, keys, mask in _blocks(q):
            inputs = q[:, :, queries], k[:, :, keys], v[:, :, keys]
            out[:, :, queries], lse[:, :, queries] = _forward(*inputs, attn_mask=mask)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, out, lse = ctx.saved_tensors
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for queries, keys, mask in _blocks(q):
            inputs = q[:, :, queries], k[:, :, keys], v[:, :, keys]
            results = out[:, :, queries], lse[:, :, queries]
            grads = _backward(grad[:, :, queries], *inputs, *results, 0.0, False, attn_mask=mask)
            grad_q[:, :, queries] = grads[0]
            grad_k[:, :, keys].add_(grads[1])
            grad_v[:, :, keys].add_(grads[2])
        return grad_q, grad_k, grad_v


def suits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Return whether `blocked_attention` takes these inputs, and is the faster."""
    if torch.compiler.is_compiling() or type(q) is not Tensor or not q.is_cpu:
        return False
    is_dense = all(x.stride(3) == 1 for x in (q, k, v))
    return is_dense and q.dtype == torch.float32 and _SHORTEST <= q.shape[2] <= _LONGEST


def blocked_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend causally. q is [B, heads, S, D], and k and v are [B, KV heads, S, D]."""
    return _BlockedAttention.apply(q, k, v)
