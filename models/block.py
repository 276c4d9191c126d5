"""One layer of the decoder: a token mixer, and then experts or a dense MLP."""

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from meshmoe.models.attention.gqa import GroupedQueryAttention
from meshmoe.models.attention.mixer import TokenMixer
from meshmoe.models.attention.mla import LatentAttention
from meshmoe.models.attention.recurrent import GatedDeltaNet, Mamba2
from meshmoe.models.config import ModelConfig
from meshmoe.models.context import PassContext
from meshmoe.models.layers.feed_forward import FeedForward
from meshmoe.models.layers.module import (
    CompileRegion,
    Module,
    ParallelStyle,
    last_summand,
    runs_only,
)
from meshmoe.models.layers.norms import RMSNorm, add_and_norm, hidden_norm
from meshmoe.models.moe.layer import MoE, NormedMoE


def make_attention(config: ModelConfig, layer: int) -> TokenMixer:
    """Build this layer's token mixer. Attention is MLA if there is a latent rank, and else GQA."""
    if config.mixer(layer) == "delta_net":
        return GatedDeltaNet(config, layer)
    if config.mixer(layer) == "mamba":
        return Mamba2(config, layer)
    if config.latent.kv_rank:
        return LatentAttention(config, layer)
    return GroupedQueryAttention(config, layer)


class Block(Module):
    """A pre-norm transformer layer. In a hybrid model it may lack either of its two sublayers."""

    parallel_style = ParallelStyle(
        compile=CompileRegion(
            "attend", children=("attention_norm", "attention", "attention_post_norm", "ffn_norm")
        )
    )
    layer_scale: Tensor | None

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        mixes, feeds = config.mixer(layer) != "none", config.has_feed_forward(layer)
        sparse, dense = layer in config.moe_layers, layer in config.mlp_layers

        def norm_if(needed: bool) -> RMSNorm | None:
            return hidden_norm(config) if needed else None

        self.attention_norm = norm_if(mixes)
        self.attention = make_attention(config, layer) if mixes else None
        self.attention_post_norm = norm_if(mixes and config.post_norms)
        self.ffn_norm = norm_if(feeds)
        self.ffn = FeedForward(config, config.dense_width) if dense else None
        self.dense_norm = norm_if(dense and sparse)
        self.moe = (NormedMoE if dense else MoE)(config, layer) if sparse else None
        self.ffn_post_norm = norm_if(feeds and config.post_norms)
        self.residual_scale = config.residual_scale
        self.register_buffer("layer_scale", torch.ones(1) if config.layer_scale else None)
        self.buffer_constants["layer_scale"] = 1.0

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        with record_function("attention"):
            x, normed = self.attend(x, context)
        if normed is not None:
            x = x + self._scaled(self._feed_forward(x, normed, context), self.ffn_post_norm)
        return x if self.layer_scale is None else x * self.layer_scale.to(x.dtype)

    def attend(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor | None]:
        """Return the hidden states after the mixer, and their norm if a second sublayer follows.

        Dense and MoE layers have this in common, so it compiles once for both.
        """
        if self.attention is None or self.attention_norm is None:
            assert self.ffn_norm is not None
            return x, self.ffn_norm(x)
        update = self.attention(self.attention_norm(x), context)
        update = self._scaled(update, self.attention_post_norm)
        if self.ffn_norm is None:
            return x + update, None
        return add_and_norm(x, update, self.ffn_norm)

    def _feed_forward(self, x: Tensor, normed: Tensor, context: PassContext) -> Tensor:
        if self.dense_norm is None and self.moe is not None:
            return self.moe(normed, context)
        assert self.ffn is not None
        with record_function("feed_forward"):
            out = self.ffn(normed)
        if self.dense_norm is None or self.moe is None:
            return out
        return self.dense_norm(out) + self.moe(x, context)

    def _scaled(self, update: Tensor, post_norm: RMSNorm | None) -> Tensor:
        if post_norm is not None:
            update = post_norm(update)
        return update if self.residual_scale == 1 else update * self.residual_scale

    def last_summand(self) -> nn.Module | None:
        is_summed = runs_only(self, Block.forward) and self.ffn_post_norm is None
        return last_summand(self.moe) if is_summed else None
