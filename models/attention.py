"""Causal attention with rotary positions, and its grouped-query form."""

from collections.abc import Callable

from torch import Tensor, nn

from models.attention_core import AttentionCore, causal_attention
from models.basic import Linear, RMSNorm, project_together
from models.config import KernelsConfig, ModelConfig
from models.context import PassContext
from models.kernels.norms import rms_norm, rotate


def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotate(x, cos.to(x.dtype), sin.to(x.dtype))


def _norm_and_turn(x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    normed = rms_norm(x.flatten(2) if len(weight) > x.shape[-1] else x, weight, eps)
    return turn(normed.view(x.shape), cos, sin)


class HeadNorm(RMSNorm):
    """Norms each head of [B, S, heads, D], or all together, and then turns them by position."""

    # From a mean over this rank's heads to that over all. None: no other rank's count.
    over_all_heads: Callable[[Tensor], Tensor] | None = None

    def forward(self, x: Tensor, context: PassContext) -> Tensor:  # type: ignore[override]
        assert context.rotation is not None
        weight = self.weight.to(x.dtype)
        if self.over_all_heads is None:
            return self.run_cheap(_norm_and_turn, x, weight, self.eps, *context.rotation)
        square = self.over_all_heads(x.float().square().mean((2, 3), keepdim=True))
        normed = x * (square + self.eps).rsqrt() * weight.view(x.shape[2:])
        return turn(normed.to(x.dtype), *context.rotation)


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
        q, k, v = joint.unflatten(-1, (-1, self.head_size)).split(self.heads, dim=2)
        if self.q_norm is None or self.k_norm is None:
            assert context.rotation is not None
            cos, sin = context.rotation
            # As a copy, the values do not keep the queries and keys from before the turn alive.
            return turn(q, cos, sin), turn(k, cos, sin), v.contiguous()
        return self.q_norm(q, context).to(x.dtype), self.k_norm(k, context).to(x.dtype), v
