"""Causal softmax attention (Vaswani et al., 2017), but for how q, k and v are projected.

It may have sinks, as in gpt-oss (OpenAI, 2025), and a gate on its output (Qiu et al., 2025).
"""

from typing import TYPE_CHECKING

from torch import Tensor

from meshmoe.models.attention.mixer import TokenMixer
from meshmoe.models.attention.sdpa import AttentionCore, attend_to_cache, causal_attention
from meshmoe.models.config import KernelsConfig, ModelConfig
from meshmoe.models.context import PassContext
from meshmoe.models.layers.linear import Linear
from meshmoe.models.layers.module import CompileRegion, ParallelStyle

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime


class Attention(TokenMixer):
    """Projects, attends and projects back. Only `core` mixes tokens, so only it communicates."""

    parallel_style = ParallelStyle(tensor="mixer", context="attention", compile=CompileRegion())
    o_proj: Linear
    sinks: Tensor | None  # [heads]

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        shape, heads = config.attention_shape(layer), config.num_attention_heads
        self.head_size, self.rotary = shape.head_size, shape.rotary
        self.value_size = config.latent.value_dim or shape.head_size
        self.q_scale = 1.0  # beyond the kernels' 1 / sqrt(D)
        if config.attention_scale is not None:
            self.q_scale = config.attention_scale * self.head_size**0.5
        self.register_parameter("sinks", None)
        if config.attention_sinks:
            self.declare("sinks", {"heads": heads}, constant=0.0)
        self.gate_proj = None
        if config.attention_gate:
            bias = config.attention_bias != "none"
            self.gate_proj = Linear(
                heads=heads * self.value_size, hidden=config.hidden_size, bias=bias
            )
        self.window = config.window(layer)
        self.core: AttentionCore = causal_attention
        self.kernels = KernelsConfig()

    def bind_runtime(self, runtime: "Runtime") -> None:
        self.core = runtime.attention_core

    def project(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v, each [B, S, its local heads, D], with RoPE applied to q and k."""
        raise NotImplementedError

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.project(x, context))
        if self.q_scale != 1:
            q = q * self.q_scale
        cache = context.kv_cache
        if cache is not None:
            cached_k, cached_v = cache.append(self.layer, k, v, self.window)
        if cache is not None and cache.length > 0:  # one new token, which sees all that is cached
            out = attend_to_cache(q, cached_k, cached_v, self.sinks)
        else:
            window = self.window if self.window and self.window < context.seq_length else None
            out = self.core(q, k, v, window, context.documents, self.kernels.attention, self.sinks)
        out = out.transpose(1, 2).flatten(2)
        if self.gate_proj is not None:
            out = out * self.gate_proj(x).sigmoid()
        return self.o_proj(out)
