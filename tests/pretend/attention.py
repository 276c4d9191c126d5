"""Emulates the flash, memory-efficient and cuDNN attention operators, with their input limits.

The limits follow torch's sdp_utils.cpp. Tensors are [B, heads, S, D] unless stated otherwise.
"""

import itertools

import torch
import torch.nn.functional as F

from tests.pretend.kernels import LOW_PRECISION, aten, emulates, require
from tests.pretend.machine import machine


def _common_refusal(q, k, v, dtypes):
    if q.dtype not in dtypes or not q.dtype == k.dtype == v.dtype:
        return f"it takes {dtypes}, and got {q.dtype}, {k.dtype} and {v.dtype}"
    if any(x.ndim != 4 or x.stride(-1) != 1 for x in (q, k, v)):
        return "it takes four dimensions, of which the last is contiguous"
    if not q.shape[2] or not k.shape[2]:
        return "a sequence is empty"
    if q.shape[1] % k.shape[1] or q.shape[-1] != k.shape[-1]:
        return "the heads of q and k do not match"
    return None


def flash_refusal(q, k, v):
    """Return why FlashAttention rejects these inputs, or None."""
    if q.shape[-1] != v.shape[-1] or q.shape[-1] > 256:
        return "q, k and v must have one head dimension, of at most 256"
    return _common_refusal(q, k, v, LOW_PRECISION)


def efficient_refusal(q, k, v):
    """Return why memory-efficient attention rejects these inputs, or None."""
    if q.shape[1] != k.shape[1]:
        return "it has no GQA"
    if any(x.shape[-1] * x.element_size() % 16 for x in (q, v)):
        return "a head must be a multiple of 16 bytes"
    return _common_refusal(q, k, v, (*LOW_PRECISION, torch.float32))


def cudnn_refusal(q, k, v, backward):
    """Return why cuDNN rejects these inputs, or None."""
    dims, hopper = (q.shape[-1], v.shape[-1]), machine().card.capability == (9, 0)
    if any(dim % 8 or dim > (256 if hopper else 128) for dim in dims):
        return "head dimensions must be multiples of 8, up to 128, or 256 on sm90"
    if backward and max(dims) > 128 and dims not in ((192, 128), (256, 256)):
        return f"its backward pass has no kernel for head dimensions {dims}"
    if k.shape[2] == 1:
        return "it takes more than one key"
    return _common_refusal(q, k, v, LOW_PRECISION)


def _accept(kernel, refusal):
    require(refusal is None, f"{kernel} attention refuses its inputs: {refusal}")


def _repeat_kv(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _scores(q, k, bias, band, scale):
    """Return masked scores. `band` is how far back and ahead a query sees: None for no limit."""
    scores = q.float() @ _repeat_kv(k, q).mT * (scale or q.shape[-1] ** -0.5)
    if bias is not None:
        scores += bias
    back, ahead = band
    queries, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    if ahead is not None:
        scores.masked_fill_(keys > queries[:, None] + ahead, -torch.inf)
    if back is not None:
        scores.masked_fill_(keys < queries[:, None] - back, -torch.inf)
    return scores


def _laid_out_like(like, values):
    if like.shape == values.shape:
        return torch.empty_like(like).copy_(values)
    return values.to(like.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _forward(q, k, v, bias, band, scale, dropout):
    """Probabilities are rounded to the inputs' dtype for the second matmul, as on tensor cores."""
    require(not dropout, "attention with dropout is not pretended")
    scores = _scores(q, k, bias, band, scale)
    lse = scores.logsumexp(-1)
    top = scores.amax(-1, keepdim=True).nan_to_num(torch.nan, neginf=0.0)
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True).clamp(min=1)  # a query that sees nothing gives 0
    return _laid_out_like(q, weights.to(q.dtype).float() @ _repeat_kv(v, q) / total), lse


def _backward(grad, q, k, v, out, lse, bias, band, scale):
    """Return the gradients of q, k and v from `out` and `lse`, which a ring may have merged."""
    require(lse.dtype == torch.float32, "attention's log-sum-exp must be fp32")
    require(grad.dtype == out.dtype == q.dtype, "attention's out and grad must have q's dtype")
    scores, grad = _scores(q, k, bias, band, scale), grad.float()
    weights = (scores - lse[..., None]).exp().masked_fill(scores.isneginf(), 0)
    centred = grad @ _repeat_kv(v, q).mT - (grad * out).sum(-1, keepdim=True)
    grad_scores = (weights * centred).to(q.dtype).float() * (scale or q.shape[-1] ** -0.5)
    grad_k, grad_v = (
        x.unflatten(1, (k.shape[1], -1)).sum(2)
        for x in (grad_scores.mT @ q.float(), weights.to(q.dtype).float().mT @ grad)
    )
    grads = grad_scores @ _repeat_kv(k, q), grad_k, grad_v
    return tuple(map(_laid_out_like, (q, k, v), grads))


def _top_left(causal):
    return None, 0 if causal else None


def _flash_band(q, k, v, causal, window_size_left=None, window_size_right=None):
    """FlashAttention lines the last query up with the last key."""
    _accept("flash", flash_refusal(q, k, v))
    require(q.shape[-1] % 8 == 0, "flash attention's head dimension must be a multiple of 8")
    shift = k.shape[2] - q.shape[2]
    back, ahead = window_size_left, 0 if causal else window_size_right
    return (
        None if back is None or back < 0 else back - shift,
        None if ahead is None or ahead < 0 else ahead + shift,
    )


def _random_state(q, dtype=torch.uint64):
    return q.new_zeros(2, dtype=dtype), q.new_zeros((), dtype=dtype)


@emulates(aten._scaled_dot_product_flash_attention.default)
def flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    out, lse = _forward(q, k, v, None, _flash_band(q, k, v, causal), scale, dropout)
    return out, lse, None, None, q.shape[2], k.shape[2], *_random_state(q), q.new_empty(0)


@emulates(aten._scaled_dot_product_flash_attention_backward.default)
def flash_backward(grad, q, k, v, out, lse, *rest, scale=None):
    *_, causal, _seed, _offset = rest
    return _backward(grad, q, k, v, out, lse, None, _flash_band(q, k, v, causal), scale)


def _sequences(offsets, longest, *tensors):
    """Split [B, S, heads, D], or [tokens, heads, D] with offsets, into [B, heads, S, D] views."""
    if offsets is None:
        return [[x.transpose(1, 2) for x in tensors]]
    require(offsets.dtype == torch.int32, "cu_seqlens must have dtype int32")
    require(offsets.is_contiguous(), "cu_seqlens must be contiguous")
    spans = list(itertools.pairwise(offsets.tolist()))
    require(all(0 <= b - a <= longest for a, b in spans), "a sequence is longer than max_seqlen")
    return [[x[a:b].transpose(0, 1)[None] for x in tensors] for a, b in spans]


def _each_sequence(offsets_q, offsets_k, max_q, max_k, of_queries, of_keys):
    sides = _sequences(offsets_q, max_q, *of_queries), _sequences(offsets_k, max_k, *of_keys)
    return [(*one, *other) for one, other in zip(*sides, strict=True) if one[0].shape[2]]


def _unwritten(like, *last, dtype=None):
    return like.new_full((*like.shape[:-1], *last), torch.nan, dtype=dtype)


@emulates(aten._flash_attention_forward.default)
def varlen_flash(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, scale=None, **window):
    out, lse = _unwritten(q, v.shape[-1]), _unwritten(q, 1, dtype=torch.float32)
    for one, its_out, its_lse, *kv in _each_sequence(
        cu_q, cu_k, max_q, max_k, (q, out, lse), (k, v)
    ):
        band = _flash_band(one, *kv, causal, **window)
        its_out[:], its_lse[..., 0] = _forward(one, *kv, None, band, scale, dropout)
    return out, lse[..., 0].mT.contiguous(), *_random_state(q), q.new_empty(0)


@emulates(aten._flash_attention_backward.default)
def varlen_flash_backward(grad, q, k, v, out, lse, *rest, scale=None, **window):
    *lengths, _dropout, causal, _seed, _offset = rest
    grad_q, grad_k, grad_v = grads = tuple(_unwritten(x, x.shape[-1]) for x in (q, k, v))
    sides = (grad, q, out, lse.mT[..., None], grad_q), (k, v, grad_k, grad_v)
    for grad, q, out, lse, grad_q, k, v, grad_k, grad_v in _each_sequence(*lengths, *sides):
        band = _flash_band(q, k, v, causal, **window)
        results = _backward(grad, q, k, v, out, lse[..., 0], None, band, scale)
        grad_q[:], grad_k[:], grad_v[:] = results
    return grads


def _check_efficient(q, k, v, bias):
    _accept("memory-efficient", efficient_refusal(q, k, v))
    if bias is not None:
        require(bias.dtype == q.dtype, "attn_bias must have the query's dtype")
        require(bias.shape == (*q.shape[:3], k.shape[2]), "attn_bias must be [B, heads, Sq, Sk]")
        aligned = all(step * bias.element_size() % 16 == 0 for step in bias.stride()[:3])
        require(aligned and bias.stride(3) == 1, "attn_bias is not correctly aligned")


@emulates(aten._scaled_dot_product_efficient_attention.default)
def efficient(q, k, v, bias, with_lse, dropout=0.0, causal=False, *, scale=None):
    _check_efficient(q, k, v, bias)
    out, lse = _forward(q, k, v, bias, _top_left(causal), scale, dropout)
    lse = F.pad(lse, (0, -q.shape[2] % 32), value=torch.inf) if with_lse else lse[..., :0]
    return out, lse, *_random_state(q, torch.int64)


@emulates(aten._scaled_dot_product_efficient_attention_backward.default)
def efficient_backward(
    grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    _check_efficient(q, k, v, bias)
    require(not wanted[3], "a gradient for attn_bias is not pretended")
    require(lse.is_contiguous() and lse.shape[2] % 8 == 0, "LSE is not correctly aligned")
    lse = lse[..., : q.shape[2]]
    return *_backward(grad, q, k, v, out, lse, bias, _top_left(causal), scale), None


@emulates(aten._scaled_dot_product_cudnn_attention.default)
def cudnn(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale=None):
    _accept("cuDNN", cudnn_refusal(q, k, v, backward=False))
    out, lse = _forward(q, k, v, bias, _top_left(causal), scale, dropout)
    lse, lengths = lse[..., None] if with_lse else None, (q.shape[2], k.shape[2])
    return out, lse, None, None, *lengths, *_random_state(q, torch.int64), None


@emulates(aten._scaled_dot_product_cudnn_attention_backward.default)
def cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, *rest, scale=None):
    _accept("cuDNN", cudnn_refusal(q, k, v, backward=True))
    require(lse.is_contiguous(), "cuDNN reads the log-sum-exp as contiguous")
    lse = lse.view(q.shape[:3])
    return _backward(grad, q, k, v, out, lse, bias, _top_left(rest[-1]), scale)
