"""Grouped-query attention (GQA; Ainslie et al., 2023), with RoPE and an optional QK norm.

Multi-head and multi-query attention are its cases with as many KV heads as heads, and with one.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from meshmoe.models.attention.base import Attention
from meshmoe.models.attention.rope import RopeTables
from meshmoe.models.config import KernelsConfig, ModelConfig
from meshmoe.models.context import PassContext
from meshmoe.models.kernels.norms import rms_norm, rms_norm_without_weight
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

    def forward(self, x: Tensor, rope: RopeTables) -> Tensor:  # type: ignore[override]
        weight = self.scale(x.dtype)
        if self.group is not None:
            local_mean_square = x.float().square().mean((2, 3), keepdim=True)
            mean_square = self.group.all_reduce(local_mean_square) / self.group.size
            normed = x * torch.rsqrt(mean_square + self.eps) * weight.view(x.shape[2:])
            return apply_rope(normed.to(x.dtype), *rope, self.kernels.rope)
        inputs = x, weight, self.eps, *rope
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
        hidden, size, bias = config.hidden_size, self.head_size, config.attention_bias
        heads, shape = config.num_attention_heads, config.attention_shape(layer)
        kv_heads = shape.kv_heads
        self.heads = [heads, kv_heads, kv_heads]  # local ones, of q, k and v
        self.has_rope = config.rotaries[self.rotary].rotated > 0
        self.value_norm_eps = config.norm_eps if config.value_norm else None

        def qk_norm(**all_heads: int) -> QKNorm | None:
            if config.qk_norm == "none":
                return None
            axis = all_heads if config.qk_norm == "all_heads" else {"head_dim": size}
            return QKNorm(config.norm_eps, config.norm == "zero_centered_rms", **axis)

        self.q_proj = Linear(heads=heads * size, hidden=hidden, bias=bias != "none")
        self.k_proj = Linear(kv_heads=kv_heads * size, hidden=hidden, bias=bias != "none")
        self.v_proj = (
            None
            if shape.keys_as_values
            else Linear(kv_heads=kv_heads * size, hidden=hidden, bias=bias != "none")
        )
        self.q_norm = qk_norm(heads=heads * size)
        self.k_norm = qk_norm(kv_heads=kv_heads * size)
        self.o_proj = Linear(hidden=hidden, heads=heads * size, bias=bias == "all")

    def bind_runtime(self, runtime: "Runtime") -> None:
        super().bind_runtime(runtime)
        if runtime.tensor_sharded:  # with fewer KV heads than ranks, several ranks replicate one
            self.heads = [max(1, count // runtime.tensor.size) for count in self.heads]

    def project(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor, Tensor]:
        if self.v_proj is None:
            qk = project_together(x, self.q_proj, self.k_proj)
            qkv = torch.cat([qk, qk[..., self.heads[0] * self.head_size :]], -1)
        else:
            qkv = project_together(x, self.q_proj, self.k_proj, self.v_proj)
        qkv = qkv.unflatten(-1, (-1, self.head_size))
        q, k, v = self._norm_and_rope(qkv, context.rope_tables(self.rotary))
        if self.value_norm_eps is not None:
            v = rms_norm_without_weight(v, self.value_norm_eps, self.kernels.norm)
        return q, k, v

    def _norm_and_rope(self, qkv: Tensor, tables: RopeTables) -> tuple[Tensor, ...]:
        q_norm, k_norm, rope = self.q_norm, self.k_norm, (*tables, self.kernels.rope)
        if q_norm is None and not self.has_rope:
            return qkv.split(self.heads, dim=2)
        if q_norm is None or k_norm is None:
            return qk_norm_rope(qkv, self.heads, None, None, 0.0, *rope)  # RoPE with no norm
        if _can_fuse(q_norm, self.head_size) and _can_fuse(k_norm, self.head_size):
            q_weight, k_weight = q_norm.scale(qkv.dtype), k_norm.scale(qkv.dtype)
            return qk_norm_rope(qkv, self.heads, q_weight, k_weight, q_norm.eps, *rope)
        q, k, v = qkv.split(self.heads, dim=2)  # each norm then applies RoPE itself
        return q_norm(q, tables).to(v.dtype), k_norm(k, tables).to(v.dtype), v
