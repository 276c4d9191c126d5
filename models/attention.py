"""Grouped-query attention with rotary positions and an RMSNorm on each query and key head."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.basic import Linear, RMSNorm, project_together
from models.config import ModelConfig
from models.context import PassContext
from models.kernels.norms import rms_norm, rotate

# queries [B, heads, S, D], keys and values [B, key-value heads, S, D] -> [B, heads, S, D]
AttentionCore = Callable[[Tensor, Tensor, Tensor], Tensor]


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)


def rotation(positions: Tensor, config: ModelConfig) -> tuple[Tensor, Tensor]:
    """cos and signed sin, each [B or 1, S, 1, D]. Element i pairs with element i + D / 2."""
    head_size, theta = config.head_size, config.rope.theta
    exponents = torch.arange(0, head_size, 2, device=positions.device) / head_size
    angles = positions[..., None, None] * (1.0 / theta**exponents)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _norm_and_rotate(x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    return rotate(rms_norm(x, weight, eps), cos.to(x.dtype), sin.to(x.dtype))


class HeadNorm(RMSNorm):
    """Norms each head, and then turns it by its position."""

    def forward(self, x: Tensor, context: PassContext) -> Tensor:  # type: ignore[override]
        assert context.rotation is not None
        weight = self.weight.to(x.dtype)
        return self.run_cheap(_norm_and_rotate, x, weight, self.eps, *context.rotation)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden, size = config.hidden_size, config.head_size
        self.head_size = size
        self.heads = [config.num_attention_heads, config.key_value_heads, config.key_value_heads]
        self.core: AttentionCore = causal_attention
        self.q_proj = Linear(heads=config.num_attention_heads * size, hidden=hidden)
        self.k_proj = Linear(heads=config.key_value_heads * size, hidden=hidden)
        self.v_proj = Linear(heads=config.key_value_heads * size, hidden=hidden)
        self.q_norm = HeadNorm(config.norm_eps, head_dim=size)
        self.k_norm = HeadNorm(config.norm_eps, head_dim=size)
        self.o_proj = Linear(hidden=hidden, heads=config.num_attention_heads * size)

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        """[B, S, H] -> [B, S, H]"""
        joint = project_together(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = joint.unflatten(-1, (-1, self.head_size)).split(self.heads, dim=2)
        q, k = self.q_norm(q, context).to(x.dtype), self.k_norm(k, context).to(x.dtype)
        out = self.core(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return self.o_proj(out.transpose(1, 2).flatten(2))
