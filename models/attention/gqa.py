"""Grouped-query attention (GQA; Ainslie et al., 2023), with RoPE and an optional QK norm.

Multi-head and multi-query attention are its cases with as many KV heads as heads, and with one.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from meshmoe.models.attention.base import Attention
from meshmoe.models.config import KernelsConfig, ModelConfig
from meshmoe.models.context import PassContext
from meshmoe.models.kernels.norms import rms_norm
from meshmoe.models.kernels.rope import apply_rope, norm_rope, qk_norm_rope
from meshmoe.models.layers.linear import Linear, project_together
from meshmoe.models.layers.module import call, runs_only
from meshmoe.models.layers.norms import FUSING_KERNELS, RMSNorm

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime, TensorGroup


def _norm_all_heads_and_rope(
    x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor, kernels: KernelsConfig
) -> Tensor:
    normed = rms_norm(x.flatten(2), weight, eps, kernels.norm)
    return apply_rope(normed.view(x.shape), cos, sin, kernels.rope)


class QKNorm(RMSNorm):
    """Normalises q or k [B, S, heads, D], and then applies RoPE.

    A weight [D] normalises each head, as in Qwen3. A weight [heads x D] normalises all heads
    together, as in OLMoE.
    """

    group: "TensorGroup | None" = None  # the ranks that hold the other heads of such a norm

    def bind_runtime(self, runtime: "Runtime") -> None:
        super().bind_runtime(runtime)
        if runtime.tensor_sharded and self.declared_specs["weight"].axes != ("head_dim",):
            self.group = runtime.tensor

    def forward(self, x: Tensor, context: PassContext) -> Tensor:  # type: ignore[override]
        assert context.rope is not None
        weight = self.weight.to(x.dtype)
        if self.group is not None:
            local_mean_square = x.float().square().mean((2, 3), keepdim=True)
            mean_square = self.group.all_reduce(local_mean_square) / self.group.size
            normed = x * torch.rsqrt(mean_square + self.eps) * weight.view(x.shape[2:])
            return apply_rope(normed.to(x.dtype), *context.rope, self.kernels.rope)
        inputs = x, weight, self.eps, *context.rope
        if len(weight) > x.shape[-1]:
            return self.run_cheap(_norm_all_heads_and_rope, *inputs, self.kernels)
        return self.run_cheap(norm_rope, *inputs, self.kernels.rope)


def _can_fuse(norm: QKNorm, head_size: int) -> bool:
    """Return whether `qk_norm_rope` may take the norm's weight in place of a call."""
    if not runs_only(norm, QKNorm.forward) or norm.run_cheap is not call:
        return False
    per_head = len(norm.weight) == head_size and norm.group is None
    return per_head and norm.kernels.rope in FUSING_KERNELS


class GroupedQueryAttention(Attention):
    """Attention in which groups of query heads share a key and a value head."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        hidden, size, bias = config.hidden_size, config.head_size, config.attention_bias
        heads, kv_heads = config.num_attention_heads, config.key_value_heads
        self.heads = [heads, kv_heads, kv_heads]  # local ones, of q, k and v

        def qk_norm(**all_heads: int) -> QKNorm | None:
            if config.qk_norm == "none":
                return None
            axis = all_heads if config.qk_norm == "all_heads" else {"head_dim": size}
            return QKNorm(config.norm_eps, **axis)

        self.q_proj = Linear(heads=heads * size, hidden=hidden, bias=bias != "none")
        self.k_proj = Linear(kv_heads=kv_heads * size, hidden=hidden, bias=bias != "none")
        self.v_proj = Linear(kv_heads=kv_heads * size, hidden=hidden, bias=bias != "none")
        self.q_norm = qk_norm(heads=heads * size)
        self.k_norm = qk_norm(kv_heads=kv_heads * size)
        self.o_proj = Linear(hidden=hidden, heads=heads * size, bias=bias == "all")

    def bind_runtime(self, runtime: "Runtime") -> None:
        super().bind_runtime(runtime)
        if runtime.tensor_sharded:  # with fewer KV heads than ranks, several ranks replicate one
            self.heads = [max(1, count // runtime.tensor.size) for count in self.heads]

    def project(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor, Tensor]:
        qkv = project_together(x, self.q_proj, self.k_proj, self.v_proj)
        qkv, q_norm, k_norm = qkv.unflatten(-1, (-1, self.head_size)), self.q_norm, self.k_norm
        assert context.rope is not None
        rope = *context.rope, self.kernels.rope
        if q_norm is None or k_norm is None:
            return qk_norm_rope(qkv, self.heads, None, None, 0.0, *rope)  # RoPE with no norm
        if _can_fuse(q_norm, self.head_size) and _can_fuse(k_norm, self.head_size):
            q_weight, k_weight = q_norm.weight.to(x.dtype), k_norm.weight.to(x.dtype)
            return qk_norm_rope(qkv, self.heads, q_weight, k_weight, q_norm.eps, *rope)
        q, k, v = qkv.split(self.heads, dim=2)  # each norm then applies RoPE itself
        return q_norm(q, context).to(x.dtype), k_norm(k, context).to(x.dtype), v
