"""The decoder-only transformer. Every model family is a setting of this one.

Modules are registered in the order in which they run, because FSDP's prefetching relies on it.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from meshmoe.models.attention.gqa import GroupedQueryAttention
from meshmoe.models.attention.mixer import KVCache, TokenMixer
from meshmoe.models.attention.mla import LatentAttention
from meshmoe.models.attention.rope import rope_tables
from meshmoe.models.config import ModelConfig, Span
from meshmoe.models.context import PassContext
from meshmoe.models.layers.embedding import Embedding
from meshmoe.models.layers.feed_forward import FeedForward
from meshmoe.models.layers.head import Head, OutputLayer
from meshmoe.models.layers.module import (
    CompileRegion,
    Module,
    ParallelStyle,
    last_summand,
    runs_only,
)
from meshmoe.models.layers.norms import RMSNorm, add_and_norm
from meshmoe.models.layers.parameters import parameter_specs
from meshmoe.models.moe.layer import MoE
from meshmoe.models.moe.router import Router

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime

EMBEDDING = "embed"  # the module that a tied head shares its weight with


def make_attention(config: ModelConfig, layer: int) -> TokenMixer:
    """Build this layer's token mixer: MLA if the config has a latent rank, and otherwise GQA."""
    if config.latent.kv_rank:
        return LatentAttention(config, layer)
    return GroupedQueryAttention(config, layer)


class Block(Module):
    """A pre-norm transformer layer: attention, and then an MoE layer or a dense MLP."""

    parallel_style = ParallelStyle(
        compile=CompileRegion("attend", children=("attention_norm", "attention", "ffn_norm"))
    )

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config.norm_eps, hidden=config.hidden_size)
        self.attention = make_attention(config, layer)
        self.ffn_norm = RMSNorm(config.norm_eps, hidden=config.hidden_size)
        sparse = layer in config.moe_layers
        self.moe = MoE(config, layer) if sparse else None
        self.ffn = None if sparse else FeedForward(config, config.dense_width)

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        with record_function("attention"):
            x, normed = self.attend(x, context)
        if self.moe is not None:
            return x + self.moe(normed, context)
        assert self.ffn is not None
        with record_function("feed_forward"):
            return x + self.ffn(normed)

    def attend(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor]:
        """Return the hidden states after attention, and their norm for the MoE layer or the MLP.

        Dense and MoE layers have this in common, so it compiles once for both.
        """
        return add_and_norm(x, self.attention(self.attention_norm(x), context), self.ffn_norm)

    def last_summand(self) -> nn.Module | None:
        return last_summand(self.moe) if runs_only(self, Block.forward) else None


def run_layers(layers: Sequence[nn.Module], x: Tensor, context: PassContext) -> Tensor:
    """Pass the hidden states through the layers in order."""
    for layer in layers:
        x = layer(x, context)
    return x


class Decoder(Module):
    """The embedding, the layers, the final norm and the head.

    Its parameters are left uninitialised, for `meshmoe.models.layers.parameters` to fill.
    """

    def __init__(self, config: ModelConfig, span: Span | None = None) -> None:
        """With a `span`, build only that pipeline stage, under the names of the full model."""
        super().__init__()
        if (vocabulary := config.vocab_size) is None:
            raise ValueError("vocab_size must be resolved before a model is built")
        self.config, hidden, tied = config, config.hidden_size, config.tie_embeddings
        self.span = span = span or Span(range(config.num_layers), first=True, last=True)
        self.embed = None
        if span.first or (span.last and tied):
            self.embed = Embedding(vocabulary, hidden, config.pad_token_id, tied=tied)
        self.layers = nn.ModuleDict({str(n): self.make_layer(n) for n in span.layers})
        self.norm = RMSNorm(config.norm_eps, hidden=hidden) if span.last else None
        self.head = Head(vocabulary, hidden, tied=tied) if span.last else None
        # Activation checkpointing over groups of layers replaces this loop.
        self.run_blocks: Callable[[Sequence[nn.Module], Tensor, PassContext], Tensor] = run_layers
        self.always_backward = False  # even through leading layers that are all frozen

    def make_layer(self, layer: int) -> nn.Module:
        """Build one layer: a module that maps hidden states [B, S, H] and a context to the same."""
        return Block(self.config, layer)

    def bind_runtime(self, runtime: "Runtime") -> None:
        if (head := self.standard_head()) is not None:
            owner = self.embed if self.embed and self.config.tie_embeddings else head
            head.shard_vocabulary(len(owner.weight), runtime.tensor)

    def standard_head(self) -> Head | None:
        """Return the head, unless this stage has none or a subclass has put in its own."""
        return self.head if isinstance(self.head, Head) else None

    def forward(self, x: Tensor, context: PassContext, labels: Tensor | None = None) -> Tensor:
        """Run this stage. The first takes tokens [B, S], and the others hidden states [B, S, H].

        The last returns the summed loss, or without labels the logits. The others return hidden
        states.
        """
        if self.embed is not None and self.span.first:
            x = self.embed(x).to(context.dtype)
            if self.always_backward and not x.requires_grad and torch.is_grad_enabled():
                x = x.requires_grad_().clone()
        if context.rope is None:
            cos, sin = rope_tables(context.rope_positions(), self.config)
            context.rope = cos.to(context.dtype), sin.to(context.dtype)
        x = self.run_blocks(list(self.layers.values()), x, context)
        if self.norm is None or self.head is None:
            return x
        embedding = self.embed.weight if self.embed and self.config.tie_embeddings else None
        with record_function("head"):
            return self.head(self.norm(x), labels, embedding)

    def logits(self, tokens: Tensor, kv_cache: KVCache | None = None) -> Tensor:
        """Return the fp32 logits of an unsharded model: [B, S] -> [B, S, V].

        With a `kv_cache`, pass the prompt first, and then one token at a time.
        """
        if kv_cache is not None and kv_cache.length > 0 and tokens.shape[1] != 1:
            raise ValueError("after the prompt, a KV cache takes one token at a time")
        logits = self(tokens, self._inference_context(tokens, kv_cache))
        if kv_cache is not None:
            kv_cache.length += tokens.shape[1]
        return logits

    def log_probs(self, tokens: Tensor) -> Tensor:
        """Return the log-probability of each token after the first: [B, S] -> [B, S - 1].

        Unless a subclass has its own ends, it never holds a [B, S, V] tensor.
        """
        inputs, labels = tokens[:, :-1], tokens[:, 1:]
        head = self.standard_head()
        if head is None or type(self).forward is not Decoder.forward:  # it may alter the logits
            return self.logits(inputs).log_softmax(-1).gather(2, labels[..., None])[..., 0]
        loss, head.loss = head.loss, OutputLayer.log_probs
        try:
            return self(inputs, self._inference_context(inputs, None), labels)
        finally:
            head.loss = loss

    def _inference_context(self, tokens: Tensor, kv_cache: KVCache | None) -> PassContext:
        start = 0 if kv_cache is None else kv_cache.length
        return PassContext(
            positions=torch.arange(start, start + tokens.shape[1], device=tokens.device)[None],
            token_mask=torch.ones_like(tokens, dtype=torch.bool),
            samples=tokens.new_zeros(len(tokens)),
            kv_cache=kv_cache,
            dtype=next(self.parameters()).dtype,
        )

    def layer_names(self) -> list[str]:
        """Return the module names of this stage's layers, in order."""
        return [f"layers.{number}" for number in self.layers]

    def routers(self) -> dict[int, Router]:
        """Return this stage's routers, by layer."""
        return {module.layer: module for module in self.modules() if isinstance(module, Router)}

    def count_parameters(self) -> tuple[int, int]:
        """Return the total and the active parameter count. All of the embedding is active."""
        specs, moe = parameter_specs(self), self.config.moe
        sizes = {name: weight.numel() for name, weight in self.named_parameters()}
        routed = sum(size for name, size in sizes.items() if "expert" in specs[name].axes)
        total = sum(sizes.values())
        return total, total - routed + routed * moe.top_k // max(1, moe.num_experts)
