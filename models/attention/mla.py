"""Multi-head latent attention (MLA; DeepSeek-AI, 2024, "DeepSeek-V2").

Keys and values, and optionally queries, are projected up from a low-rank latent. RoPE is applied
to only a part of each head, and for the keys all heads share that part.
"""

import torch
from torch import Tensor

from meshmoe.models.attention.base import Attention
from meshmoe.models.config import ModelConfig
from meshmoe.models.context import PassContext
from meshmoe.models.kernels.rope import apply_rope
from meshmoe.models.layers.linear import Linear
from meshmoe.models.layers.norms import RMSNorm

_LATENT_EPS = 1e-6  # transformers uses this for the two latent norms, whatever the model's eps


class LatentAttention(Attention):
    """MLA. Under tensor parallelism, the down-projections to the latents are replicated."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        latent, hidden, heads = config.latent, config.hidden_size, config.num_attention_heads
        assert latent.kv_rank is not None
        self.kv_rank, self.interleaved = latent.kv_rank, latent.interleaved
        self.rope_size = config.rotary_dim
        self.nope_size = self.head_size - self.rope_size
        scaling, bias = config.rope.scaling, config.attention_bias != "none"
        self.q_scale *= scaling.gain(scaling.mscale_all_dim) ** 2  # YaRN's attention temperature

        self.has_q_latent = latent.q_rank is not None
        if latent.q_rank is None:
            self.q_proj = Linear(heads=heads * self.head_size, hidden=hidden)
        else:
            self.q_a_proj = Linear(latent=latent.q_rank, hidden=hidden, bias=bias)
            self.q_a_norm = RMSNorm(_LATENT_EPS, latent=latent.q_rank)
            self.q_b_proj = Linear(heads=heads * self.head_size, latent=latent.q_rank)
        self.kv_a_proj = Linear(latent=self.kv_rank + self.rope_size, hidden=hidden, bias=bias)
        self.kv_a_norm = RMSNorm(_LATENT_EPS, latent=self.kv_rank)
        kv_size = self.nope_size + self.value_size
        self.kv_b_proj = Linear(heads=heads * kv_size, latent=self.kv_rank)
        self.o_proj = Linear(
            hidden=hidden, heads=heads * self.value_size, bias=config.attention_bias == "all"
        )

    def project(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor, Tensor]:
        q = self.q_b_proj(self.q_a_norm(self.q_a_proj(x))) if self.has_q_latent else self.q_proj(x)
        q = q.unflatten(-1, (-1, self.head_size))
        q_nope, q_rope = q.split([self.nope_size, self.rope_size], -1)

        kv_latent, k_rope = self.kv_a_proj(x).split([self.kv_rank, self.rope_size], -1)
        kv = self.kv_b_proj(self.kv_a_norm(kv_latent))
        kv = kv.unflatten(-1, (-1, self.nope_size + self.value_size))
        k_nope, v = kv.split([self.nope_size, self.value_size], -1)

        k_rope = self._apply_rope(k_rope[:, :, None], context).expand(*k_nope.shape[:3], -1)
        q = torch.cat([q_nope, self._apply_rope(q_rope, context)], -1)
        return q, torch.cat([k_nope, k_rope], -1), v

    def _apply_rope(self, x: Tensor, context: PassContext) -> Tensor:
        if self.interleaved:  # q and k are reordered the same way, so their dot product holds
            x = x.unflatten(-1, (-1, 2)).mT.flatten(-2)
        return apply_rope(x, *context.rope_tables(self.rotary), self.kernels.rope)
