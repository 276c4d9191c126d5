"""Latent attention, as in DeepSeek-V3."""

import torch
from torch import Tensor

from meshmoe.models.attention.gqa import Attention
from meshmoe.models.basic import Linear, RMSNorm
from meshmoe.models.config import ModelConfig
from meshmoe.models.context import PassContext
from meshmoe.models.kernels.rope import apply_rope

_EPS = 1e-6  # of the two inner norms, whatever the model's: so it is in transformers


class LatentAttention(Attention):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        latent, hidden, heads = config.latent, config.hidden_size, config.num_attention_heads
        assert latent.kv_rank is not None
        self.rank, self.interleaved = latent.kv_rank, latent.interleaved
        self.rotated, self.fixed = config.rotated_size, self.head_size - config.rotated_size
        scaling, bias = config.rope.scaling, config.attention_bias != "none"
        self.gain = scaling.gain(scaling.mscale_all_dim) ** 2

        self.narrow_queries = latent.q_rank is not None
        if latent.q_rank is None:
            self.q_proj = Linear(heads=heads * self.head_size, hidden=hidden)
        else:
            self.q_a_proj = Linear(latent=latent.q_rank, hidden=hidden, bias=bias)
            self.q_a_norm = RMSNorm(_EPS, latent=latent.q_rank)
            self.q_b_proj = Linear(heads=heads * self.head_size, latent=latent.q_rank)
        self.kv_a_proj = Linear(latent=self.rank + self.rotated, hidden=hidden, bias=bias)
        self.kv_a_norm = RMSNorm(_EPS, latent=self.rank)
        self.kv_b_proj = Linear(heads=heads * (self.fixed + self.value_size), latent=self.rank)
        self.o_proj = Linear(
            hidden=hidden, heads=heads * self.value_size, bias=config.attention_bias == "all"
        )

    def project(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor, Tensor]:
        q = (
            self.q_b_proj(self.q_a_norm(self.q_a_proj(x)))
            if self.narrow_queries
            else self.q_proj(x)
        )
        q, q_turning = q.unflatten(-1, (-1, self.head_size)).split([self.fixed, self.rotated], -1)
        latent, k_turning = self.kv_a_proj(x).split([self.rank, self.rotated], -1)
        sizes = [self.fixed, self.value_size]
        k, v = (
            self.kv_b_proj(self.kv_a_norm(latent)).unflatten(-1, (-1, sum(sizes))).split(sizes, -1)
        )
        shared = self._turned(k_turning[:, :, None], context).expand(*k.shape[:3], -1)
        q = torch.cat([q, self._turned(q_turning, context)], -1)
        return q if self.gain == 1 else q * self.gain, torch.cat([k, shared], -1), v

    def _turned(self, x: Tensor, context: PassContext) -> Tensor:
        assert context.rotation is not None
        if self.interleaved:  # queries and keys are reordered alike, so their product is the same
            x = x.unflatten(-1, (-1, 2)).mT.flatten(-2)
        return apply_rope(x, *context.rotation, self.kernels.rope)
