"""Causal softmax attention (Vaswani et al., 2017), but for how q, k and v are projected."""

from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.attention.mixer import TokenMixer
from meshmoe.models.attention.sdpa import AttentionCore, causal_attention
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

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.head_size, self.value_size = config.head_size, config.value_size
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
        cache = context.kv_cache
        if cache is not None:
            cached_k, cached_v = cache.append(self.layer, k, v, self.window)
        if cache is not None and cache.length > 0:  # one new token, which sees all that is cached
            out = F.scaled_dot_product_attention(q, cached_k, cached_v, enable_gqa=True)
        else:
            window = self.window if self.window and self.window < context.seq_length else None
            out = self.core(q, k, v, window, context.documents, self.kernels.attention)
        return self.o_proj(out.transpose(1, 2).flatten(2))
