"""Causal attention through `scaled_dot_product_attention`, with windows, documents and sinks."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshmoe.models.attention.kernels import choose_kernel, pad_heads, repeat_kv, unpad_heads
from meshmoe.models.attention.mixer import Documents
from meshmoe.models.kernels.cpu import attention as cpu_attention

# Queries [B, heads, S, D], keys [B, KV heads, S, D], values [B, KV heads, S, Dv],
# the window, the documents, `kernels.attention` and the sinks [heads] -> [B, heads, S, Dv]
AttentionCore = Callable[
    [Tensor, Tensor, Tensor, int | None, Documents | None, str, Tensor | None], Tensor
]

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
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend within the window and the document. On CUDA no score matrix is built."""
    if sinks is not None:
        q, k = _with_sink_column(q, k, sinks)
    kernel = choose_kernel(kernel, q, v, masked=window is not None or documents is not None)
    padded = pad_heads(kernel, q, k, v)
    sink_column = None if sinks is None else q.shape[3] - 1
    attend = partial(_one_sequence, window=window, kernel=kernel, sink_column=sink_column)
    out = attend(*padded) if documents is None else _each_document(*padded, documents, attend)
    return unpad_heads(out, v)


def attend_to_cache(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
    """Attend from one new token to all the cached keys and values."""
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[3])  # a KV head's queries, as a sequence
    if sinks is None:
        return F.scaled_dot_product_attention(grouped, k, v).reshape(*q.shape[:3], -1)
    scores = (grouped @ k.mT).float() * q.shape[3] ** -0.5
    sinks = sinks.float().view(k.shape[1], -1, 1).expand(len(q), -1, -1, -1)
    probabilities = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return (probabilities.to(v.dtype) @ v).reshape(*q.shape[:3], -1)


def _with_sink_column(q: Tensor, k: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Give each query one more element, which is its head's sink, and each key a zero there.

    A sink is then an ordinary key that has only that element, and a value of zero.
    """
    size = q.shape[3]
    column = (sinks.float() * (size + 1) ** 0.5).to(q.dtype)[:, None, None]
    scaled = q * ((size + 1) / size) ** 0.5  # a kernel scales the scores by the new size
    return torch.cat([scaled, column.expand(*q.shape[:3], 1)], 3), F.pad(k, (0, 1))


def _after_sink(k: Tensor, v: Tensor, sink_column: int) -> tuple[Tensor, Tensor]:
    """Put the sink's key and value before the others."""
    k, v = F.pad(k, (0, 0, 1, 0)), F.pad(v, (0, 0, 1, 0))
    k[:, :, 0, sink_column].fill_(1)
    return k, v


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kernel: str) -> Tensor:
    """Call SDPA with only `kernel` enabled, so that it cannot silently fall back to math."""
    causal, grouped = mask is None, q.shape[1] > k.shape[1]
    if causal and cpu_attention.suits(q, k, v):
        return cpu_attention.blocked_attention(q, k, v)
    if kernel == "torch":
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
    with sdpa_kernel(_BACKENDS[kernel]):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)


def _one_sequence(
    q: Tensor, k: Tensor, v: Tensor, *, window: int | None, kernel: str, sink_column: int | None
) -> Tensor:
    length = q.shape[2]
    if window is None or window >= length:
        if kernel == "efficient":
            k, v = repeat_kv(q, k, v)
        if sink_column is None:
            return _sdpa(q, k, v, None, kernel)
        q = F.pad(q, (0, 0, 1, 0))  # a query for the sink keeps the causal mask square
        return _sdpa(q, *_after_sink(k, v, sink_column), None, kernel)[:, :, 1:]
    if kernel != "torch":
        kernel = "efficient"  # flash takes no mask
    k, v = repeat_kv(q, k, v)
    positions, parts = torch.arange(length, device=q.device), []
    for first in range(0, length, _WINDOW_QUERIES):
        rows = slice(first, first + _WINDOW_QUERIES)
        keys = slice(max(0, first - window + 1), rows.stop)
        distance = positions[rows, None] - positions[keys]
        mask = (distance >= 0) & (distance < window)
        seen = k[:, :, keys], v[:, :, keys]
        if sink_column is not None:
            seen, mask = _after_sink(*seen, sink_column), F.pad(mask, (1, 0), value=True)
        parts.append(_sdpa(q[:, :, rows], *seen, mask, kernel))
    return torch.cat(parts, 2)


def _each_document(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, attend: Callable[..., Tensor]
) -> Tensor:
    """Attend in each document. It uses `split`: each slice would get a full-size gradient."""
    outs = []
    for lengths, *row in zip(documents.lengths, q.split(1), k.split(1), v.split(1), strict=True):
        for doc_q, doc_k, doc_v in zip(*(x.split(lengths, 2) for x in row), strict=True):
            outs.append(attend(doc_q, doc_k, doc_v).transpose(1, 2))
    return torch.cat(outs, 1).view(len(q), -1, *outs[0].shape[2:]).transpose(1, 2)
