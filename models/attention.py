"""Grouped-query attention with rotary positions and an RMSNorm on each query and key head."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.basic import Linear, RMSNorm
from models.config import ModelConfig
from models.context import PassContext

# queries [B, heads, S, D], keys and values [B, key-value heads, S, D] -> [B, heads, S, D]
AttentionCore = Callable[[Tensor, Tensor, Tensor], Tensor]


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)


def _rotation(positions: Tensor, head_size: int, theta: float) -> tuple[Tensor, Tensor]:
    """cos and signed sin, each [B or 1, S, 1, D]. Element i pairs with element i + D / 2."""
    exponents = torch.arange(0, head_size, 2, device=positions.device) / head_size
    angles = positions[..., None, None] * (1.0 / theta**exponents)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos.to(x.dtype), x.roll(x.shape[-1] // 2, -1), sin.to(x.dtype))


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden, size = config.hidden_size, config.head_size
        self.head_size = size
        self.theta = config.rope.theta
        self.core: AttentionCore = causal_attention
        self.q_proj = Linear(heads=config.num_attention_heads * size, hidden=hidden)
        self.k_proj = Linear(heads=config.key_value_heads * size, hidden=hidden)
        self.v_proj = Linear(heads=config.key_value_heads * size, hidden=hidden)
        self.q_norm = RMSNorm(config.norm_eps, head_dim=size)
        self.k_norm = RMSNorm(config.norm_eps, head_dim=size)
        self.o_proj = Linear(hidden=hidden, heads=config.num_attention_heads * size)

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        """[B, S, H] -> [B, S, H]"""
        if context.rotation is None:
            context.rotation = _rotation(context.positions, self.head_size, self.theta)
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.head_size))
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q = _rotate(self.q_norm(q), *context.rotation).to(x.dtype)
        k = _rotate(self.k_norm(k), *context.rotation).to(x.dtype)
        out = self.core(q.transpose(1, 2), k.transpose(1, 2), v.to(x.dtype).transpose(1, 2))
        return self.o_proj(out.transpose(1, 2).flatten(2))
