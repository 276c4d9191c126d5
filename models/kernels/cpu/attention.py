"""Causal attention on a CPU that skips the masked half of the scores.

torch's FlashAttention for the CPU skips only blocks of 512 keys, so on a short sequence it computes
nearly all of them. Here each block of queries is given only the keys that it can see.

The backward pass is always in fp32. Without AMX, torch's is several times slower in 16 bits on a
short sequence, where its GEMMs are small.
"""

from typing import Any

import torch
from torch import Tensor

_QUERIES = 64  # in a block
# The sequence lengths at which this is faster.
_LENGTHS = {torch.float32: range(192, 1025)}
if not torch.cpu.get_capabilities().get("amx_tile", False):
    _LENGTHS |= dict.fromkeys((torch.bfloat16, torch.float16), range(1, 768))
_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def _blocks(k: Tensor) -> list[tuple[slice, slice, Tensor]]:
    """Return each block's queries, keys and mask, which has the dtype of `k`."""
    length = k.shape[2]
    mask = k.new_full((length, length), -torch.inf).triu_(1)
    rows = [slice(start, start + _QUERIES) for start in range(0, length, _QUERIES)]
    return [(queries, slice(queries.stop), mask[queries, : queries.stop]) for queries in rows]


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, heads, length, size = q.shape
        out = q.new_empty(batch, length, heads, size).transpose(1, 2)
        lse = q.new_empty(batch, length, heads, dtype=torch.float32).transpose(1, 2)
        for queries, keys, mask in _blocks(k):
            inputs = q[:, :, queries], k[:, :, keys], v[:, :, keys]
            out[:, :, queries], lse[:, :, queries] = _forward(*inputs, attn_mask=mask)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, out, lse = ctx.saved_tensors
        k, v = k.float(), v.float()
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for queries, keys, mask in _blocks(k):
            block_grad, block_q, block_out = (x[:, :, queries].float() for x in (grad, q, out))
            inputs = block_q, k[:, :, keys], v[:, :, keys]
            results = block_out, lse[:, :, queries]
            grads = _backward(block_grad, *inputs, *results, 0.0, False, attn_mask=mask)
            grad_q[:, :, queries] = grads[0]
            grad_k[:, :, keys].add_(grads[1])
            grad_v[:, :, keys].add_(grads[2])
        return grad_q, grad_k.to(q.dtype), grad_v.to(q.dtype)


def suits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Return whether `blocked_attention` takes these inputs, and is the faster."""
    if torch.compiler.is_compiling() or type(q) is not Tensor or not q.is_cpu:
        return False
    is_dense = all(x.stride(3) == 1 for x in (q, k, v))
    return is_dense and q.numel() > 0 and q.shape[2] in _LENGTHS.get(q.dtype, ())


def blocked_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend causally. q is [B, heads, S, D], and k and v are [B, KV heads, S, D]."""
    return _BlockedAttention.apply(q, k, v)
