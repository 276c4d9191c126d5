"""Linear attention with a decaying state, with or without the delta rule.

Each value head has a state S [Dk, Dv]. For each token, with a decay a between 0 and 1:

    S <- a S + k u^T        out = S^T q

With u = v this is the SSD layer of Mamba-2 (Dao and Gu, 2024). With u = beta (v - a S^T k), which
replaces what the state holds for k, it is the gated delta rule (Yang et al., 2024). Both papers'
chunked forms run matmuls within a chunk of tokens, and carry only the state between chunks, so
time and memory are linear in the length.

q and k are [B, S, key heads, Dk], v is [B, S, heads, Dv], and `log_decay` and `beta` are
[B, S, heads]. Consecutive heads share a key head. A state is [B, heads, Dk, Dv], in fp32.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

if TYPE_CHECKING:
    from meshmoe.models.attention.mixer import Documents

CHUNK = 64
# A decay below e^-40 counts as 0. It is far below rounding, and CPUs are slow on subnormal numbers.
_MIN_LOG_DECAY = -40.0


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


def chunked(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the last state, from an empty one. It computes in fp32."""
    (batch, length, key_heads, _), out_dtype = q.shape, v.dtype
    dtype, size = torch.promote_types(v.dtype, torch.float32), min(CHUNK, length)

    def in_chunks(x: Tensor) -> Tensor:
        """[B, S, heads, D] -> [chunks, B, key heads, heads in a group, C, D], padded with zeros."""
        if length % size:
            x = F.pad(x, (0, 0, 0, 0, 0, -length % size))
        x = x.unflatten(2, (key_heads, -1)).unflatten(1, (-1, size)).permute(1, 0, 3, 4, 2, 5)
        return x.to(dtype, memory_format=torch.contiguous_format).contiguous()

    q, k, v, log_decay = map(in_chunks, (q, k, v, log_decay[..., None]))
    between = _decay_between_tokens(log_decay)
    from_start, to_end = _exp(log_decay.cumsum(-2)), between[..., -1, :, None]

    # A token's update is u = v - w S, where S is the state at the start of its chunk.
    w = None
    if beta is not None:
        beta = in_chunks(beta[..., None])
        # The updates of a chunk depend on each other through (I + A) U = beta (V - decayed K S),
        # with A strictly lower triangular. The solver reads only that triangle.
        identity = torch.eye(size, dtype=dtype, device=v.device)
        coupling = (k @ k.mT) * between * beta
        inverse = torch.linalg.solve_triangular(coupling, identity, upper=False, unitriangular=True)
        inverse = inverse * beta.mT
        v, w = inverse @ v, _times_shared(inverse * from_start.mT, k)

    states, updates, last = _scan((k * to_end).mT, v, w, from_start[..., -1:, :])
    out = torch.addcmul(((q @ k.mT) * between) @ updates, from_start, q @ states)
    out = out.permute(1, 0, 4, 2, 3, 5).to(out_dtype, memory_format=torch.contiguous_format)
    return out.reshape(batch, -1, last.shape[1], v.shape[-1])[:, :length], last


def _exp(log_decay: Tensor) -> Tensor:
    return F.threshold(log_decay, _MIN_LOG_DECAY, -torch.inf).exp()


def _decay_between_tokens(log_decay: Tensor) -> Tensor:
    """[..., C, 1] -> [..., C, C]: the decay from token j to token i, or 0 if j is the later one.

    Each entry sums only the tokens after j. A difference of two running sums would round by what
    came before j, which may be another document.
    """
    size = log_decay.shape[-2]
    later = torch.ones(size, size, dtype=torch.bool, device=log_decay.device).triu(1)
    return _exp(log_decay.mT.where(later, 0).cumsum(-1)).mT.tril()


def _times_shared(by_head: Tensor, shared: Tensor) -> Tensor:
    """Multiply each head's matrix by its key head's, which is not copied for the group."""
    return (by_head.flatten(-3, -2) @ shared[..., 0, :, :]).unflatten(-2, by_head.shape[-3:-1])


def _scan(
    keys: Tensor, v: Tensor, w: Tensor | None, decay: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Carry the state through the chunks. `keys` [..., Dk, C] are decayed to their chunk's end.

    Return the state at each chunk's start, the updates, and the last state. It uses `unbind`:
    indexing would give each chunk a full-size gradient, and make the backward pass quadratic.
    """
    state = v.new_zeros(*keys.shape[1:-1], v.shape[-1])
    states, updates = [], list(v.unbind())
    corrections = None if w is None else w.unbind()
    for index, (chunk_keys, chunk_decay) in enumerate(zip(keys, decay, strict=True)):
        states.append(state)
        if corrections is not None:
            updates[index] = updates[index] - corrections[index] @ state
        state = torch.addcmul(chunk_keys @ updates[index], state, chunk_decay)
    return torch.stack(states), v if w is None else torch.stack(updates), state.flatten(1, 2)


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
