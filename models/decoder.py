"""The one decoder. Modules are registered in the order in which they run; prefetch relies on it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from meshmoe.models.attention.gqa import Attention, GroupedAttention
from meshmoe.models.attention.mla import LatentAttention
from meshmoe.models.attention.rope import rotation
from meshmoe.models.basic import Embedding, Head, RMSNorm, add_and_norm
from meshmoe.models.config import ModelConfig, Span
from meshmoe.models.context import PassContext
from meshmoe.models.layers.feed_forward import FeedForward
from meshmoe.models.layers.parameters import parameter_specs
from meshmoe.models.moe.layer import MoE
from meshmoe.models.moe.router import Router


def make_attention(config: ModelConfig, layer: int) -> Attention:
    return (LatentAttention if config.latent.kv_rank else GroupedAttention)(config, layer)


class Block(nn.Module):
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
        """All before the feed-forward layer. It is alike in every layer, so it compiles once."""
        return add_and_norm(x, self.attention(self.attention_norm(x), context), self.ffn_norm)


def in_turn(blocks: Sequence[nn.Module], x: Tensor, context: PassContext) -> Tensor:
    for block in blocks:
        x = block(x, context)
    return x


class Decoder(nn.Module):
    """Parameters are left unfilled: see `meshmoe.models.layers.parameters`."""

    def __init__(self, config: ModelConfig, span: Span | None = None) -> None:
        """With a `span`, only that part of it, under the names that it has in the whole."""
        super().__init__()
        if (vocabulary := config.vocab_size) is None:
            raise ValueError("vocab_size must be resolved before a model is built")
        self.config, hidden, tied = config, config.hidden_size, config.tie_embeddings
        self.span = span = span or Span(range(config.num_layers), first=True, last=True)
        embeds = span.first or (span.last and tied)
        self.embed = Embedding(vocabulary, hidden, config.pad_token_id) if embeds else None
        self.layers = nn.ModuleDict({str(n): self.make_layer(n) for n in span.layers})
        self.norm = RMSNorm(config.norm_eps, hidden=hidden) if span.last else None
        self.head = Head(vocabulary, hidden, tied=tied) if span.last else None
        self.run_blocks: Callable[[Sequence[nn.Module], Tensor, PassContext], Tensor] = in_turn
        self.backward_to_the_start = False  # even through layers that are all frozen

    def make_layer(self, layer: int) -> nn.Module:
        """Its forward takes activations [B, S, H] and the context, and returns activations."""
        return Block(self.config, layer)

    def forward(self, x: Tensor, context: PassContext, labels: Tensor | None = None) -> Tensor:
        """The first part takes tokens [B, S], and the last returns what the head does.

        Anywhere else, both ends are activations [B, S, H].
        """
        if self.embed is not None and self.span.first:
            x = self.embed(x).to(context.dtype)
            if self.backward_to_the_start and not x.requires_grad and torch.is_grad_enabled():
                x = x.requires_grad_().clone()
        if context.rotation is None:
            cos, sin = rotation(context.rotary_positions(), self.config)
            context.rotation = cos.to(context.dtype), sin.to(context.dtype)
        x = self.run_blocks(list(self.layers.values()), x, context)
        if self.norm is None or self.head is None:
            return x
        embedding = self.embed.weight if self.embed and self.config.tie_embeddings else None
        with record_function("head"):
            return self.head(self.norm(x), labels, embedding)

    def logits(self, tokens: Tensor) -> Tensor:
        """[B, S] -> [B, S, V] in fp32, of a whole model that is not sharded."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        real, dtype = torch.ones_like(tokens, dtype=torch.bool), next(self.parameters()).dtype
        return self(
            tokens, PassContext(positions, real, tokens.new_zeros(len(tokens)), dtype=dtype)
        )

    def routers(self) -> dict[int, Router]:
        """By layer."""
        return {module.layer: module for module in self.modules() if isinstance(module, Router)}

    def count_parameters(self) -> tuple[int, int]:
        """All of them, and those that one token uses (the embedding counts whole)."""
        specs, moe = parameter_specs(self), self.config.moe
        sizes = {name: weight.numel() for name, weight in self.named_parameters()}
        routed = sum(size for name, size in sizes.items() if "expert" in specs[name].axes)
        total = sum(sizes.values())
        return total, total - routed + routed * moe.top_k // max(1, moe.num_experts)
