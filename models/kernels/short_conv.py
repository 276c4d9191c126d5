"""The short causal convolution of recurrent mixers: depthwise, and followed by SiLU.

It is a sum of a few shifted copies, so it needs no transpose, and a document's first tokens simply
leave out the copies that would reach into the document before.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def _distances(x: Tensor, taps: Tensor) -> range:
    return range(1, min(len(taps), x.shape[1]))


def _within_documents(pairs: Tensor, distance: int, positions: Tensor | None) -> Tensor:
    """Zero the entries [B, S - distance, C] whose two tokens lie in different documents."""
    return pairs if positions is None else pairs * (positions[:, distance:, None] >= distance)


def _convolve(x: Tensor, taps: Tensor, bias: Tensor | None, positions: Tensor | None) -> Tensor:
    out = x * taps[-1] if bias is None else torch.addcmul(bias, x, taps[-1])
    for distance in _distances(x, taps):
        earlier = _within_documents(x[:, :-distance], distance, positions)
        out[:, distance:].addcmul_(earlier, taps[-1 - distance])
    return out


class _ShortConv(torch.autograd.Function):
    """Accumulates in the taps' precision, and saves only its inputs."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, taps: Tensor, bias: Tensor | None, positions: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(x, taps, bias, positions)
        out = _convolve(x.to(taps.dtype), taps, bias, positions)
        return F.silu(out, inplace=True).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stored, taps, bias, positions = ctx.saved_tensors
        x = stored.to(taps.dtype)
        grad = torch.ops.aten.silu_backward(grad.to(x.dtype), _convolve(x, taps, bias, positions))
        grad_x, grad_taps = grad * taps[-1], torch.zeros_like(taps)
        grad_taps[-1] = (grad * x).sum((0, 1))
        for distance in _distances(x, taps):
            later = _within_documents(grad[:, distance:], distance, positions)
            grad_x[:, :-distance].addcmul_(later, taps[-1 - distance])
            grad_taps[-1 - distance] = (later * x[:, :-distance]).sum((0, 1))
        grad_bias = None if bias is None else grad.sum((0, 1))
        return grad_x.to(stored.dtype), grad_taps, grad_bias, None


def short_conv(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None) -> Tensor:
    """Convolve x [B, S, C] with `weight` [C, 1, taps], whose last tap is the token's own.

    `positions` [B, S] are the tokens' places in their documents, if several share a sequence.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    taps = weight[:, 0].T.to(dtype).contiguous()
    return _ShortConv.apply(x, taps, None if bias is None else bias.to(dtype), positions)
