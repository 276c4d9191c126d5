"""The chunked form of `linear_attention.py`'s recurrence, with its backward pass.

Within a chunk of C tokens everything is a matmul, and only the state passes from chunk to chunk
(Dao and Gu, 2024; Yang et al., 2024). For one chunk that starts with the state S:

    G [C, C]    the decay from token j to token i, and 0 where j is the later one
    e, f [C]    the decay from the chunk's start to each token, and from each token to its end

    U   = V                                            or, with the delta rule,
    U   = (I + A)^-1 beta (V - e K S)                  where A = beta (K K^T * G) below the diagonal
    out = e Q S + (Q K^T * G) U
    S  <- e[-1] S + K^T (f U)

As in flash-linear-attention, matmuls run in the inputs' precision, and the decays, the inverse and
the running state in fp32. Chunked tensors are [chunks, B x heads, C, D].
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

CHUNK = 64
# A decay below e^-40 counts as 0. It is far below rounding, and CPUs are slow on subnormal numbers.
_MIN_LOG_DECAY = -40.0


class _Chunks(NamedTuple):
    """Moves tensors between [B, S, heads, D] and the chunked layout."""

    batch: int
    length: int
    heads: int

    def split(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Pad the last chunk with zeros, and give each head a copy of its key head."""
        size = min(CHUNK, self.length)
        if self.length % size:
            x = F.pad(x, (0, 0, 0, 0, 0, -self.length % size))
        x = x.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4)[:, :, :, None]
        out = x.new_empty(*x.shape[:3], self.heads // x.shape[2], *x.shape[4:], dtype=dtype)
        return out.copy_(x).flatten(1, 3)

    def join(self, x: Tensor, heads: int) -> Tensor:
        """Undo `split`. For key heads, that sums over the copies."""
        x = x.unflatten(1, (self.batch, heads, -1))
        x = x.sum(3) if x.shape[3] > 1 else x[:, :, :, 0]
        return x.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : self.length]


class _Decays(NamedTuple):
    between: Tensor  # G
    from_start: Tensor  # e, [..., C, 1]
    to_end: Tensor  # f, [..., C, 1]


def _exp_(log_decay: Tensor) -> Tensor:
    return torch.threshold_(log_decay, _MIN_LOG_DECAY, -torch.inf).exp_()


def _decays(log_decay: Tensor, dtype: torch.dtype) -> _Decays:
    """Sum each entry of G over only the tokens after j.

    A difference of two running sums would round by what came before j, which may be another
    document. `log_decay` [..., C, 1] is -inf where one starts.
    """
    size = log_decay.shape[-2]
    transposed = _exp_(log_decay.mT.expand(-1, -1, size, -1).triu(1).cumsum_(-1))
    between = transposed.to(dtype).triu().mT.contiguous()
    return _Decays(between, _exp_(log_decay.cumsum(-2)), transposed[..., -1:].clone())


def _row_dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True, dtype=torch.promote_types(a.dtype, torch.float32))


def _sum_from_here_on(x: Tensor) -> Tensor:
    return x.flip(-2).cumsum(-2).flip(-2)


class _ChunkedScan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ctx.chunks = chunks = _Chunks(*v.shape[:3])
        dtype, fp32 = v.dtype, torch.promote_types(v.dtype, torch.float32)
        queries, keys, updates = (chunks.split(x, dtype) for x in (q, k, v))
        between, from_start, to_end = decays = _decays(
            chunks.split(log_decay[..., None], fp32), dtype
        )
        written_keys, chunk_decay = (keys * to_end.to(dtype)).mT, from_start[..., -1:, :]

        inverse = solve = read_keys = None
        if beta is not None:
            betas = chunks.split(beta[..., None], fp32)
            coupling = (keys @ keys.mT).mul_(between) * betas  # the solver reads only A's triangle
            identity = torch.eye(keys.shape[-2], dtype=fp32, device=v.device)
            inverse = torch.linalg.solve_triangular(
                coupling, identity, upper=False, unitriangular=True
            ).to(dtype)
            del coupling
            solve, read_keys = inverse * betas.mT.to(dtype), keys * from_start.to(dtype)

        states = v.new_empty(*keys.shape[:2], keys.shape[3], v.shape[3])  # at each chunk's start
        state = v.new_zeros(states.shape[1:], dtype=fp32)
        for n, (start, update) in enumerate(zip(states, updates, strict=True)):
            start.copy_(state)
            if solve is not None and read_keys is not None:
                torch.bmm(
                    solve[n], torch.baddbmm(update, read_keys[n], start, alpha=-1), out=update
                )
            state.mul_(chunk_decay[n]).add_(torch.bmm(written_keys[n], update))
        del written_keys, solve, read_keys

        out = (queries @ keys.mT).mul_(between) @ updates
        out.addcmul_(queries @ states, from_start.to(dtype))
        ctx.save_for_backward(
            q, k, v, beta, *decays, states, inverse, None if beta is None else updates
        )
        state = state.unflatten(0, (chunks.batch, -1))
        ctx.mark_non_differentiable(state)
        ctx.set_materialize_grads(False)
        return chunks.join(out, chunks.heads).contiguous(), state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
        q, k, v, beta, between, from_start, to_end, states, inverse, updates = ctx.saved_tensors
        chunks, dtype = ctx.chunks, v.dtype
        queries, keys, values, grad = (chunks.split(x, dtype) for x in (q, k, v, grad_out))
        e, f, chunk_decay = from_start.to(dtype), to_end.to(dtype), from_start[..., -1:, :]
        betas = None if beta is None else chunks.split(beta[..., None], dtype)
        updates = values if updates is None else updates

        # Back through the chunks. With the delta rule, `grad_v` ends as the gradient of
        # beta (V - e K S), and is multiplied by beta further down.
        scores = (queries @ keys.mT).mul_(between)
        grad_v, written_keys = scores.mT @ grad, keys * f
        grad_states = (queries * e).mT @ grad  # becomes that of the state at each chunk's end
        read_keys = None if betas is None else (keys * (e * betas)).mT
        grad_state = torch.zeros_like(states[0], dtype=from_start.dtype)
        for n in reversed(range(len(states))):
            before = torch.addcmul(grad_states[n], grad_state, chunk_decay[n])
            grad_v[n].baddbmm_(written_keys[n], grad_states[n].copy_(grad_state))
            if read_keys is not None:
                grad_v[n] = torch.bmm(inverse[n].mT, grad_v[n])
                before -= torch.bmm(read_keys[n], grad_v[n])
            grad_state = before
        del written_keys, read_keys

        # The gradients of log G, log e and log f are each a gradient times its value.
        grad_scores = grad @ updates.mT
        grad_between = scores.mul_(grad_scores)
        grad_q, grad_k = (grad @ states.mT).mul_(e), (updates @ grad_states.mT).mul_(f)
        grad_from_start, grad_to_end = _row_dots(grad_q, queries), _row_dots(grad_k, keys)
        grad_from_start[..., -1:, :] += chunk_decay * _row_dots(states, grad_states).sum(-2, True)
        grad_q += grad_scores.mul_(between) @ keys
        grad_k += grad_scores.mT @ queries
        del grad_scores, grad_states, grad, queries

        grad_beta = None
        if betas is not None:
            # Both of these lack a factor of -beta, so that beta's gradient needs no division.
            grad_read = (grad_v @ states.mT).mul_(e)
            grad_gram = (grad_v @ updates.mT).mul_(between).tril_(-1)
            coupled, read = (keys @ keys.mT).mul_(grad_gram), _row_dots(grad_read, keys)
            grad_beta = _row_dots(grad_v, values) - read - coupled.sum(-1, True, dtype=read.dtype)
            grad_from_start -= read * betas
            grad_between.addcmul_(coupled, betas, value=-1)
            grad_gram *= betas
            grad_k.addcmul_(grad_read, betas, value=-1).sub_((grad_gram + grad_gram.mT) @ keys)
            grad_v *= betas
            grad_beta = chunks.join(grad_beta, chunks.heads)[..., 0].to(beta.dtype)

        # A token's decay is in the e of the tokens from it on, in the f of those before it, and in
        # the G between any two on either side of it.
        grad_between = grad_between.to(from_start.dtype).tril_(-1)
        grad_from_start += (grad_between.sum(-1) - grad_between.sum(-2))[..., None]
        earlier = F.pad(grad_to_end[..., :-1, :], (0, 0, 1, 0)).cumsum(-2)
        grad_decay = chunks.join(_sum_from_here_on(grad_from_start) + earlier, chunks.heads)[..., 0]
        grad_q, grad_k = (chunks.join(x, q.shape[2]) for x in (grad_q, grad_k))
        return grad_q, grad_k, chunks.join(grad_v, chunks.heads), grad_decay, grad_beta


def chunked(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the outputs, from an empty state, and the last state, which has no gradient."""
    return _ChunkedScan.apply(q, k, v, log_decay, beta)
