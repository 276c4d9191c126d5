"""Causal attention with rotary positions, and its grouped-query form."""

from collections.abc import Callable

from torch import Tensor, nn

from meshmoe.models.attention.sdpa import AttentionCore, causal_attention
from meshmoe.models.basic import Linear, RMSNorm, project_together
from meshmoe.models.config import KernelsConfig, ModelConfig
from meshmoe.models.context import PassContext
from meshmoe.models.hooks import is_hooked
from meshmoe.models.kernels.norms import rms_norm
from meshmoe.models.kernels.rope import apply_rope, norm_rope, qk_norm_rope


def _norm_all_heads_and_rope(
    x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor, kernels: KernelsConfig
) -> Tensor:
    normed = rms_norm(x.flatten(2), weight, eps, kernels.norm)
    return apply_rope(normed.view(x.shape), cos, sin, kernels.rope)


class HeadNorm(RMSNorm):
    """Norms each head of [B, S, heads, D], or all together, and then applies RoPE."""

    # From a mean over this rank's heads to that over all. None: no other rank's count.
    over_all_heads: Callable[[Tensor], Tensor] | None = None

    def forward(self, x: Tensor, context: PassContext) -> Tensor:  # type: ignore[override]
        assert context.rotation is not None
        weight = self.weight.to(x.dtype)
        if self.over_all_heads is not None:
            square = self.over_all_heads(x.float().square().mean((2, 3), keepdim=True))
            normed = x * (square + self.eps).rsqrt() * weight.view(x.shape[2:])
            return apply_rope(normed.to(x.dtype), *context.rotation, self.kernels.rope)
        inputs = x, weight, self.eps, *context.rotation
        if len(weight) > x.shape[-1]:
            return self.run_cheap(_norm_all_heads_and_rope, *inputs, self.kernels)
        return self.run_cheap(norm_rope, *inputs, self.kernels.rope)

    def fuses(self, head_size: int) -> bool:
        """Whether `qk_norm_rope` may take its weight in place of a call."""
        per_head = len(self.weight) == head_size and self.over_all_heads is None
        fusable = type(self) is HeadNorm and self.kernels.rope in ("triton", "compiled")
        return fusable and per_head and not (self.alone or is_hooked(self))


class Attention(nn.Module):
    o_proj: Linear

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.head_size, self.value_size = config.head_size, config.value_size
        self.window = config.window(layer)
        self.core: AttentionCore = causal_attention
        self.kernels = KernelsConfig()

    def project(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor, Tensor]:
        """[B, S, H] -> queries, keys and values, each [B, S, its heads, D]"""
        raise NotImplementedError

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        """[B, S, H] -> [B, S, H]"""
        q, k, v = (part.transpose(1, 2) for part in self.project(x, context))
        window = self.window if self.window and self.window < context.length else None
        out = self.core(q, k, v, window, context.documents, self.kernels.attention).transpose(1, 2)
        return self.o_proj(out.flatten(2))


class GroupedAttention(Attention):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        hidden, size, bias = config.hidden_size, config.head_size, config.attention_bias
        self.heads = [config.num_attention_heads, config.key_value_heads, config.key_value_heads]
        self.q_proj, self.k_proj, self.v_proj = (
            Linear(heads=count * size, hidden=hidden, bias=bias != "none") for count in self.heads
        )

        def norm(count: int) -> HeadNorm | None:
            axis = {"heads": count * size} if config.qk_norm == "all_heads" else {"head_dim": size}
            return None if config.qk_norm == "none" else HeadNorm(config.norm_eps, **axis)

        self.q_norm, self.k_norm = map(norm, self.heads[:2])
        self.o_proj = Linear(hidden=hidden, heads=self.heads[0] * size, bias=bias == "all")

    def project(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor, Tensor]:
        joint = project_together(x, self.q_proj, self.k_proj, self.v_proj)
        qkv, q_norm, k_norm = joint.unflatten(-1, (-1, self.head_size)), self.q_norm, self.k_norm
        assert context.rotation is not None
        rope = *context.rotation, self.kernels.rope
        if q_norm is None or k_norm is None:
            return qk_norm_rope(qkv, self.heads, None, None, 0.0, *rope)
        if all(isinstance(one, HeadNorm) and one.fuses(self.head_size) for one in (q_norm, k_norm)):
            q_weight, k_weight = q_norm.weight.to(x.dtype), k_norm.weight.to(x.dtype)
            return qk_norm_rope(qkv, self.heads, q_weight, k_weight, q_norm.eps, *rope)
        q, k, v = qkv.split(self.heads, dim=2)
        return q_norm(q, context).to(x.dtype), k_norm(k, context).to(x.dtype), v
