"""RoPE (Su et al., 2021), with the QK norm before it, by the kernel that `kernels.rope` names.

`cos` and `sin` are [B or 1, S, 1, D]. Element i pairs with element i + D / 2, and the first half of
`sin` is negated.
"""

from typing import Any

import torch
from torch import Tensor

from meshmoe.models.kernels.compiled import compiled, eager_kernel
from meshmoe.models.kernels.norms import rms_norm


def reference_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE in plain operations, which are also what `torch.compile` fuses."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    out = x * cos
    for half, other, part in zip(
        out.chunk(2, -1), x.chunk(2, -1)[::-1], sin.chunk(2, -1), strict=True
    ):
        half.addcmul_(other, part, value=direction)
    return out


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the inverse rotation, so `x` need not be saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1), None, None


def norm_rope(
    x: Tensor, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor, kernel: str = "torch"
) -> Tensor:
    """Apply RoPE to [B, S, heads, D], after an RMSNorm of each head if there is a `weight` [D]."""
    kernel = eager_kernel(kernel)
    if kernel == "triton":
        from meshmoe.models.kernels.triton import rope

        return rope.norm_rope(x, [x.shape[2]], [weight], eps, cos, sin)[0]
    if kernel == "compiled":
        return compiled(norm_rope)(x, weight, eps, cos, sin)
    if weight is not None:
        x = rms_norm(x, weight, eps)
    rotate = reference_rope if kernel == "plain" else _Rotate.apply
    return rotate(x, cos.to(x.dtype), sin.to(x.dtype))


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, kernel: str = "torch") -> Tensor:
    """Apply RoPE to queries or keys [B, S, heads, D]."""
    return norm_rope(x, None, 0.0, cos, sin, kernel)


def qk_norm_rope(
    qkv: Tensor,
    heads: list[int],
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    kernel: str = "torch",
) -> tuple[Tensor, Tensor, Tensor]:
    """Split the fused projection [B, S, heads, D] into q, k and v, with `norm_rope` on q and k."""
    kernel = eager_kernel(kernel)
    if kernel == "triton":
        from meshmoe.models.kernels.triton import rope

        q, k, v = rope.norm_rope(qkv, heads, [q_weight, k_weight], eps, cos, sin)
        return q, k, v
    if kernel == "compiled":
        return compiled(qk_norm_rope)(qkv, heads, q_weight, k_weight, eps, cos, sin)
    q, k, v = qkv.split(heads, dim=2)
    if q_weight is None:
        # v is a view of the fused QKV output. Copy it, so that the pre-RoPE q and k can be freed.
        v = v.contiguous()
    return norm_rope(q, q_weight, eps, cos, sin), norm_rope(k, k_weight, eps, cos, sin), v
