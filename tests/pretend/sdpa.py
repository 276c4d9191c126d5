"""Chooses a kernel for `F.scaled_dot_product_attention` as a CUDA build of torch does."""

import functools

import torch
import torch.nn.functional as F

from tests.pretend import attention
from tests.pretend.kernels import aten
from tests.pretend.machine import machine

Backend, Params = torch._C._SDPBackend, torch._C._SDPAParams
_DEFAULT_ORDER = torch._C._get_sdp_priority_order()


def _heads_match(p):
    return p.query.is_cuda and (p.enable_gqa or p.query.shape[1] == p.key.shape[1])


def _needs_grad(p):
    return torch.is_grad_enabled() and any(x.requires_grad for x in (p.query, p.key, p.value))


def can_use_flash(p, debug=False):
    square = not p.is_causal or p.query.shape[2] == p.key.shape[2]
    fits = square and p.attn_mask is None and not attention.flash_refusal(p.query, p.key, p.value)
    return torch._C._get_flash_sdp_enabled() and _heads_match(p) and fits


def can_use_efficient(p, debug=False):
    fits = not attention.efficient_refusal(p.query, p.key, p.value)
    return torch._C._get_mem_efficient_sdp_enabled() and _heads_match(p) and fits


def can_use_cudnn(p, debug=False):
    fits = not attention.cudnn_refusal(p.query, p.key, p.value, _needs_grad(p))
    return torch._C._get_cudnn_sdp_enabled() and _heads_match(p) and fits


def _choose(p):
    usable = {
        Backend.CUDNN_ATTENTION: can_use_cudnn,
        Backend.FLASH_ATTENTION: can_use_flash,
        Backend.EFFICIENT_ATTENTION: can_use_efficient,
        Backend.MATH: lambda _: torch._C._get_math_sdp_enabled(),
    }
    order = torch._C._get_sdp_priority_order()
    prefers_cudnn = order == _DEFAULT_ORDER and machine().card.capability >= (9, 0)
    for backend in usable if prefers_cudnn else map(Backend, order):
        if backend in usable and usable[backend](p):
            return backend
    raise RuntimeError("No available kernel. Aborting execution.")


def sdpa(on_cpu, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    q, k, v, bias = query, key, value, attn_mask
    if not q.is_cuda:
        return on_cpu(q, k, v, bias, dropout_p, is_causal, **options)
    scale = options.get("scale") or q.shape[-1] ** -0.5
    params = Params(q, k, v, bias, dropout_p, is_causal, options.get("enable_gqa", False))
    backend, rest = _choose(params), (dropout_p, is_causal)
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.full_like(bias, -torch.inf, dtype=q.dtype).masked_fill(bias, 0)
    if backend == Backend.MATH:
        return aten._scaled_dot_product_attention_math(q, k, v, bias, *rest, **options)[0]
    if backend == Backend.FLASH_ATTENTION:
        if padding := -q.shape[-1] % 8:
            q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
        out = aten._scaled_dot_product_flash_attention(q, k, v, *rest, scale=scale)[0]
        return out[..., :-padding] if padding else out
    kernel = aten._scaled_dot_product_cudnn_attention
    if backend == Backend.EFFICIENT_ATTENTION:
        kernel, keys = aten._scaled_dot_product_efficient_attention, k.shape[2]
        if bias is not None:
            bias = F.pad(bias, (0, -keys % 8))[..., :keys].expand(*q.shape[:3], keys)
    return kernel(q, k, v, bias, _needs_grad(params), *rest, scale=scale)[0]


def install():
    F.scaled_dot_product_attention = functools.partial(sdpa, F.scaled_dot_product_attention)
    torch.backends.cudnn.version = lambda: 92000
    torch._C._is_flash_attention_available = lambda: True
    torch._C._can_use_flash_attention = can_use_flash
    torch._C._can_use_mem_efficient_attention = can_use_efficient
    torch._C._can_use_cudnn_attention = can_use_cudnn
