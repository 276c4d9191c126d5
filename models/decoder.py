"""The decoder-only transformer. Every model family is a setting of this one.

Modules are registered in the order in which they run, because FSDP's prefetching relies on it.
"""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from meshmoe.models.attention.mixer import KVCache
from meshmoe.models.attention.rope import rope_tables
from meshmoe.models.block import Block
from meshmoe.models.config import ModelConfig, Span
from meshmoe.models.context import PassContext
from meshmoe.models.layers.embedding import Embedding
from meshmoe.models.layers.head import Head, LossFunction, OutputLayer
from meshmoe.models.layers.module import Module
from meshmoe.models.layers.norms import hidden_norm
from meshmoe.models.layers.parameters import parameter_specs
from meshmoe.models.moe.aux_loss import attach_loss
from meshmoe.models.moe.router import Router
from meshmoe.models.mtp import MtpEnds
from meshmoe.models.vision.encoder import VISION, VisionEncoder
from meshmoe.models.vision.images import Image, ImageFeatures, mrope_positions

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime

EMBEDDING = "embed"  # the module that a tied head shares its weight with


def run_layers(layers: Sequence[nn.Module], x: Tensor, context: PassContext) -> Tensor:
    """Pass the hidden states through the layers in order."""
    for layer in layers:
        x = layer(x, context)
    return x


class Decoder(Module):
    """The embedding, the layers, the final norm and the head, and then any MTP layers.

    Its parameters are left uninitialised, for `meshmoe.models.layers.parameters` to fill.
    """

    def __init__(self, config: ModelConfig, span: Span | None = None) -> None:
        """With a `span`, build only that pipeline stage, under the names of the full model.

        Only the full model has the vision encoder, which a layout places apart from the stages.
        """
        super().__init__()
        if (vocabulary := config.vocab_size) is None:
            raise ValueError("vocab_size must be resolved before a model is built")
        self.config, hidden, tied = config, config.hidden_size, config.tie_embeddings
        self.vision = VisionEncoder(config) if config.vision and span is None else None
        self.span = span = span or Span(range(config.num_layers), first=True, last=True)
        self.embed = None
        if span.first or (span.last and config.last_stage_embeds):
            self.embed = Embedding(vocabulary, hidden, config.pad_token_id, tied=tied)
        self.layers = nn.ModuleDict({str(n): self.make_layer(n) for n in config.layers_in(span)})
        self.norm = hidden_norm(config) if span.last else None
        self.head = self._make_head(vocabulary) if span.last else None
        self.mtp = None
        if span.last and config.mtp.num_layers:
            self.mtp = nn.ModuleDict({str(n): MtpEnds(config) for n in config.mtp_layers})
        # Activation checkpointing over groups of layers replaces this loop.
        self.run_blocks: Callable[[Sequence[nn.Module], Tensor, PassContext], Tensor] = run_layers
        self.always_backward = False  # even through leading layers that are all frozen

    def make_layer(self, layer: int) -> nn.Module:
        """Build one layer: a module that maps hidden states [B, S, H] and a context to the same."""
        return Block(self.config, layer)

    def _make_head(self, vocabulary: int) -> Head:
        config = self.config
        return Head(
            vocabulary,
            config.hidden_size,
            tied=config.tie_embeddings,
            bias=config.head_bias,
            divisor=config.logit_divisor,
            softcap=config.logit_softcap,
        )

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
        if self.span.first:
            x = self._embed(x, context)
            if context.images:
                context.image_features = self._encode(context)
            if context.image_features is not None:
                x = context.image_features.embed(x)
            if self.always_backward and not x.requires_grad and torch.is_grad_enabled():
                x = x.requires_grad_().clone()
        if context.rope is None:
            self._set_rope_tables(context)
        x = self._run_span(x, context)
        if self.norm is None:
            return x
        with record_function("head"):
            out = self._run_head(x := self.norm(x), labels, context.loss)
        if context.mtp_targets is None:
            return out
        return attach_loss(out, self._mtp_loss(x, context) * context.mtp_loss_scale)

    def _encode(self, context: PassContext) -> ImageFeatures:
        if self.vision is None:
            raise ValueError("this model has no vision encoder")
        return self.vision.features(context.images, context.token_mask.shape[1], context.dtype)

    def _run_span(self, x: Tensor, context: PassContext) -> Tensor:
        """Run this stage's layers, and add the DeepStack features after the model's first ones."""
        deepstack = [n for n in self.span.layers if n < len(self.config.vision.deepstack_layers)]
        for number in deepstack:
            x = self.run_blocks([self.layers[str(number)]], x, context)
            if context.image_features is not None:
                x = context.image_features.add(x, level=number + 1)
        others = self.span.layers[len(deepstack) :]
        return self.run_blocks([self.layers[str(n)] for n in others], x, context)

    def _set_rope_tables(self, context: PassContext) -> None:
        positions, tables = context.rope_positions(), []
        for rotary in self.config.rotaries:
            cos, sin = rope_tables(positions, rotary, self.config, context.seq_length)
            tables.append((cos.to(context.dtype), sin.to(context.dtype)))
        context.rope, context.full_attention_rope = tables[0], tables[-1]

    def _embed(self, tokens: Tensor, context: PassContext) -> Tensor:
        if self.embed is None:  # a subclass has looked the tokens up itself
            return tokens
        x, scale = self.embed(tokens).to(context.dtype), self.config.embedding_scale
        return x if scale == 1 else x * scale

    def _run_head(
        self, x: Tensor, labels: Tensor | None, loss: LossFunction | None = None
    ) -> Tensor:
        if self.head is None:
            return x
        embedding = self.embed.weight if self.embed and self.config.tie_embeddings else None
        return self.head(x, labels, embedding, *([] if loss is None else [loss]))

    def _mtp_loss(self, x: Tensor, context: PassContext) -> Tensor:
        """Run the MTP layers on the final norm's output. Report and return their summed loss."""
        assert self.mtp is not None and context.mtp_targets is not None
        tokens, labels = (targets.unbind(-1) for targets in context.mtp_targets)
        losses = []
        for (number, ends), ahead, targets in zip(self.mtp.items(), tokens, labels, strict=True):
            assert isinstance(ends, MtpEnds)
            x = ends.input(self._embed(ahead.contiguous(), context), x)
            x = ends.norm(self.run_blocks([self.layers[number]], x, context))
            with record_function("head"):
                losses.append(self._run_head(x, targets))
        loss = torch.stack(losses).sum()
        context.mtp_loss = loss.detach()
        return loss

    def logits(
        self, tokens: Tensor, kv_cache: KVCache | None = None, images: Sequence[Image] = ()
    ) -> Tensor:
        """Return the fp32 logits of an unsharded model: [B, S] -> [B, S, V].

        With a `kv_cache`, pass the prompt and its `images` first, and then one token at a time.
        """
        return self._infer(tokens, kv_cache, None, images=images)

    def next_token_logits(
        self, tokens: Tensor, kv_cache: KVCache | None = None, images: Sequence[Image] = ()
    ) -> Tensor:
        """Return the `logits` of the last position, without computing the others: -> [B, V]."""
        if not self.has_standard_ends():
            return self.logits(tokens, kv_cache, images)[:, -1]
        return self._infer(
            tokens, kv_cache, tokens, lambda head, x, _: head.logits(x[:, -1]), images
        )

    def log_probs(self, tokens: Tensor) -> Tensor:
        """Return the log-probability of each token after the first: [B, S] -> [B, S - 1].

        Unless a subclass has its own ends, it never holds a [B, S, V] tensor.
        """
        inputs, labels = tokens[:, :-1], tokens[:, 1:]
        if not self.has_standard_ends():
            return self.logits(inputs).log_softmax(-1).gather(2, labels[..., None])[..., 0]
        return self._infer(inputs, None, labels, OutputLayer.log_probs)

    def has_standard_ends(self) -> bool:
        """Return whether the head honours `context.loss`, which a subclass may not."""
        return self.standard_head() is not None and type(self).forward is Decoder.forward

    def _infer(
        self,
        tokens: Tensor,
        kv_cache: KVCache | None,
        labels: Tensor | None,
        loss: LossFunction | None = None,
        images: Sequence[Image] = (),
    ) -> Tensor:
        start = 0 if kv_cache is None else kv_cache.length
        if start and (tokens.shape[1] != 1 or images):
            raise ValueError("after the prompt, a KV cache takes one token at a time")
        context = PassContext(
            positions=torch.arange(start, start + tokens.shape[1], device=tokens.device)[None],
            token_mask=torch.ones_like(tokens, dtype=torch.bool),
            samples=tokens.new_zeros(len(tokens)),
            seq_length=start + tokens.shape[1],
            kv_cache=kv_cache,
            dtype=next(self.parameters()).dtype,
            loss=loss,
        )
        if images:
            self._add_images(context, images)
        elif kv_cache is not None and kv_cache.mrope_shift is not None:
            context.mrope_positions = kv_cache.mrope_shift + start
        out = self(tokens, context, labels)
        if kv_cache is not None:
            kv_cache.length = context.seq_length
        return out

    def _add_images(self, context: PassContext, images: Sequence[Image]) -> None:
        """Give a prompt's context its images, and their positions."""
        context.images, (rows, length) = images, context.token_mask.shape
        indices = torch.arange(length + 1).repeat(rows, 1)  # one more, for the next token
        positions = mrope_positions(indices, images, self.config.vision.merge_size)
        positions = positions.to(context.token_mask.device)
        context.mrope_positions = positions[:, :-1]
        if context.kv_cache is not None:
            context.kv_cache.mrope_shift = positions[:, -1:] - length

    def without_vision(self) -> "Decoder":
        """Return a view of this model that shares all of its modules but the vision encoder."""
        view = copy.copy(self)
        view._modules = {name: one for name, one in self._modules.items() if name != VISION}
        view.vision = None
        return view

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
