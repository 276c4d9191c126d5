"""Causal attention through `scaled_dot_product_attention`, with windows and document masks."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshmoe.models.attention.kernels import choose_kernel, pad_heads, repeat_kv, unpad_heads
from meshmoe.models.attention.mixer import Documents

# Queries [B, heads, S, D], keys [B, KV heads, S, D], values [B, KV heads, S, Dv],
# the window, the documents and `kernels.attention` -> [B, heads, S, Dv]
AttentionCore = Callable[[Tensor, Tensor, Tensor, int | None, Documents | None, str], Tensor]

_WINDOW_QUERIES = 1024  # at a time, so that no mask is sequence x sequence
_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "flash3": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None = None,
    documents: Documents | None = None,
    kernel: str = "auto",
) -> Tensor:
    """Attend within the window and the document. On CUDA no score matrix is built."""
    kernel = choose_kernel(kernel, q, v, masked=window is not None or documents is not None)
    padded = pad_heads(kernel, q, k, v)
    if documents is None:
        return unpad_heads(_one_sequence(*padded, window, kernel), v)
    return unpad_heads(_each_document(*padded, window, documents, kernel), v)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kernel: str) -> Tensor:
    """Call SDPA with only `kernel` enabled, so that it cannot silently fall back to math."""
    causal, grouped = mask is None, q.shape[1] > k.shape[1]
    if kernel == "torch":
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
    with sdpa_kernel(_BACKENDS[kernel]):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)


def _one_sequence(q: Tensor, k: Tensor, v: Tensor, window: int | None, kernel: str) -> Tensor:
    length = q.shape[2]
    if window is None or window >= length:
        if kernel == "efficient":
            k, v = repeat_kv(q, k, v)
        return _sdpa(q, k, v, None, kernel)
    if kernel != "torch":
        kernel = "efficient"  # flash takes no mask
    k, v = repeat_kv(q, k, v)
    positions, parts = torch.arange(length, device=q.device), []
    for first in range(0, length, _WINDOW_QUERIES):
        rows = slice(first, first + _WINDOW_QUERIES)
        keys = slice(max(0, first - window + 1), rows.stop)
        distance = positions[rows, None] - positions[keys]
        mask = (distance >= 0) & (distance < window)
        parts.append(_sdpa(q[:, :, rows], k[:, :, keys], v[:, :, keys], mask, kernel))
    return torch.cat(parts, 2)


def _each_document(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, documents: Documents, kernel: str
) -> Tensor:
    """Attend in each document. It uses `split`: each slice would get a full-size gradient."""
    outs = []
    for lengths, *row in zip(documents.lengths, q.split(1), k.split(1), v.split(1), strict=True):
        for doc_q, doc_k, doc_v in zip(*(x.split(lengths, 2) for x in row), strict=True):
            outs.append(_one_sequence(doc_q, doc_k, doc_v, window, kernel).transpose(1, 2))
    return torch.cat(outs, 1).view(len(q), -1, *outs[0].shape[2:]).transpose(1, 2)
