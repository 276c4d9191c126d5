"""Linear attention with a decaying state, with or without the delta rule.

Each value head has a state S [Dk, Dv]. For each token, with a decay a between 0 and 1:

    S <- a S + k u^T        out = S^T q

With u = v this is the SSD layer of Mamba-2 (Dao and Gu, 2024). With u = beta (v - a S^T k), which
replaces what the state holds for k, it is the gated delta rule (Yang et al., 2024). Training runs
the chunked form of `chunked_scan.py`, whose time and memory are linear in the length.

q and k are [B, S, key heads, Dk], v is [B, S, heads, Dv], and `log_decay` and `beta` are
[B, S, heads]. Consecutive heads share a key head. A state is [B, heads, Dk, Dv], in fp32.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from meshmoe.models.kernels.chunked_scan import chunked

if TYPE_CHECKING:
    from meshmoe.models.attention.mixer import Documents


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    documents: "Documents | None" = None,
    kernel: str = "torch",
) -> Tensor:
    """Return the outputs [B, S, heads, Dv], with an empty state at the start of each document."""
    if kernel == "fla":
        return _flash_linear_attention(q, k, v, log_decay, beta, documents)
    if documents is not None:  # a decay of exactly 0 forgets all that came before
        log_decay = log_decay.masked_fill((documents.positions == 0)[..., None], -torch.inf)
    return chunked(q, k, v, log_decay, beta)[0]


def recurrent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the last state, token by token: the reference, and the decode step."""
    dtype, heads = torch.promote_types(v.dtype, torch.float32), v.shape[2]
    q, k = (x.to(dtype).repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    if state is None:
        state = q.new_zeros(len(v), heads, k.shape[3], v.shape[3])
    outs = []
    for t, (query, key, value) in enumerate(zip(*(x.unbind(1) for x in (q, k, v)), strict=True)):
        state, update = state * log_decay[:, t, :, None, None].exp(), value.to(dtype)
        if beta is not None:
            update = beta[:, t, :, None] * (update - (key[..., None, :] @ state)[..., 0, :])
        state = state + key[..., None] * update[..., None, :]
        outs.append((query[..., None, :] @ state)[..., 0, :])
    return torch.stack(outs, 1).to(v.dtype), state


def _flash_linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    documents: "Documents | None",
) -> Tensor:
    """Run the Triton kernels of flash-linear-attention, an optional package."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    q, k = (x.to(v.dtype).repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    inputs = [q, k, v, log_decay] if beta is None else [q, k, v, log_decay, beta]
    bounds = {}
    if documents is not None:  # it takes all documents in one row
        inputs = [x.flatten(0, 1)[None] for x in inputs]
        bounds = {"cu_seqlens": documents.offsets}
    function = chunk_simple_gla if beta is None else chunk_gated_delta_rule
    return function(*inputs, scale=1.0, **bounds)[0].reshape(v.shape)
