"""`ModelConfig`: the decoder's architecture, the sizes that follow from it, and its checks.

Every model family is a setting of this one config. `KernelsConfig` chooses how the decoder's
operations are computed, which does not change the architecture.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

from annotated_types import Gt, Le, MinLen

from meshmoe.models.config.attention import LatentConfig, RopeConfig
from meshmoe.models.config.fields import (
    Count,
    Layers,
    NoEffect,
    NonNegativeInt,
    PathText,
    Positive,
    Size,
    Width,
    free,
    listed_divisors,
    refuse_unused,
)
from meshmoe.models.config.moe import MoEConfig


class Span(NamedTuple):
    """The consecutive layers that one pipeline stage holds."""

    layers: range
    first: bool  # whether the stage also holds the embedding
    last: bool  # whether it also holds the final norm and the head


@dataclass(frozen=True)
class ModelConfig:
    """The decoder. See [pretrained models](pretrained.md) and [custom models](own-models.md)."""

    path: PathText | None = None
    """A Hugging Face name or folder. Its config sets every key that you leave unset."""
    revision: Annotated[str, MinLen(1)] | None = None
    """A branch, tag or commit of that name. null: `main`. The run records the commit."""
    ignore_settings: list[str] = free([])
    """Keys of that config to ignore, where meshmoe would refuse them."""
    upcycle: bool = False
    """Start the experts as copies of a dense model's feed-forward layers."""
    hidden_size: Width = 128
    """Size of the hidden states."""
    num_layers: Layers = 2
    """Decoder layers."""
    num_attention_heads: Width = 4
    """Query heads."""
    num_query_groups: Width | None = 2
    """Key-value heads, for grouped-query attention (GQA). null: one for each query head."""
    head_dim: Width | None = None
    """Size of a head. null: `hidden_size / num_attention_heads`."""
    qk_norm: Literal["head", "all_heads", "none"] = "head"
    """An RMSNorm on queries and keys: over each head (Qwen3), or over all heads together
    (OLMoE)."""
    attention_bias: Literal["none", "qkv", "all"] = "none"
    """Which of attention's projections have a bias."""
    sliding_window: Count | None = None
    """A token attends to this many tokens, itself included. null: to all before it."""
    sliding_layers: list[NonNegativeInt] | None = None
    """The layers that use the sliding window, counting from 0. null: all."""
    max_position_embeddings: Count | None = None
    """The context length that an export declares, if it is longer than `train.seq_length`."""
    ffn_hidden_size: Width | None = None
    """FFN width of dense layers, and of experts that do not set one. null: see
    `expansion_ratio`."""
    expansion_ratio: Annotated[float, Gt(0), Le(1024)] | None = None
    """The FFN width as a multiple of `hidden_size`. With neither key, a dense layer is as wide as a
    token's active experts together."""
    vocab_size: Size | None = None
    """Rows of the embedding. null: the data's vocabulary."""
    make_vocab_size_divisible_by: Width = free(64)
    """Each tensor-parallel shard of the vocabulary is padded to a multiple of this. The padding
    does not change what is learnt."""
    tie_embeddings: bool = False
    """Use the embedding's weight as the output layer's."""
    pad_token_id: NonNegativeInt | None = None
    """Looking up this token gives its embedding no gradient, as in transformers."""
    init_std: Positive = 0.02
    """Standard deviation with which every matrix is initialised."""
    base_lr: Positive | None = free(None)
    """The `optimizer.lr` that suits this model from scratch, used if the run sets none."""
    norm_eps: Positive = 1e-6
    """Epsilon of every RMSNorm."""
    _target_: str | None = None
    """A custom model, as `module.Class`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Arguments for its constructor. Any unknown key beside `_target_` goes here."""
    rope: RopeConfig = field(default_factory=RopeConfig)
    latent: LatentConfig = field(default_factory=LatentConfig)
    moe: MoEConfig = field(default_factory=MoEConfig)

    @property
    def head_size(self) -> int:
        """The size of a query or key head."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def key_value_heads(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def rotary_dim(self) -> int:
        """How many elements of a head RoPE is applied to."""
        if self.latent.kv_rank is None:
            return self.head_size
        return self.latent.rope_dim or self.head_size // 2

    @property
    def value_size(self) -> int:
        """The size of a value head."""
        return self.latent.value_dim or self.head_size

    @property
    def original_context_length(self) -> int | None:
        """The context length before RoPE scaling."""
        return self.rope.scaling.original_max_position_embeddings or self.max_position_embeddings

    def window(self, layer: int) -> int | None:
        """Return a layer's sliding window, or None if it has full attention."""
        slides = self.sliding_layers is None or layer in self.sliding_layers
        return self.sliding_window if slides else None

    def revision_of(self, name: str | None) -> str | None:
        """Return the revision at which to read a hub name, such as the tokenizer's."""
        return self.revision if name == self.path else None

    def without_source(self) -> "ModelConfig":
        """Return this config without its reference to a pretrained model."""
        return replace(self, path=None, revision=None, ignore_settings=[])

    @property
    def has_custom_code(self) -> bool:
        """Whether the model or its router is a user's class."""
        return bool(self._target_ or self.moe.router._target_)

    def without_custom_code(self) -> "ModelConfig":
        """Return this config with the built-in model and router classes."""
        router = replace(self.moe.router, _target_=None, arguments={})
        return replace(self, _target_=None, arguments={}, moe=replace(self.moe, router=router))

    @property
    def _ffn_width(self) -> int | None:
        if self.expansion_ratio is None:
            return self.ffn_hidden_size
        return max(1, round(self.expansion_ratio * self.hidden_size))

    @property
    def expert_width(self) -> int:
        """The FFN width of one routed expert."""
        return self.moe.ffn_hidden_size or self._ffn_width or max(1, self.hidden_size // 2)

    @property
    def shared_width(self) -> int:
        """The FFN width of all shared experts together."""
        return self.moe.num_shared_experts * (self.moe.shared_ffn_hidden_size or self.expert_width)

    @property
    def dense_width(self) -> int:
        """The FFN width of a dense layer."""
        return self._ffn_width or self.moe.top_k * self.expert_width + self.shared_width

    @property
    def moe_layers(self) -> list[int]:
        """The indices of the layers that have experts."""
        moe = self.moe
        if not moe.num_experts:
            return []
        return [
            layer
            for layer in range(moe.first_dense_layers, self.num_layers)
            if (layer + 1) % moe.moe_every == 0
            and layer not in moe.dense_layers
            and not (moe.dense_every and (layer + 1) % moe.dense_every == 0)
        ]

    def __post_init__(self) -> None:
        for key, needed in (
            ("arguments", "_target_"),
            ("revision", "path"),
            ("ignore_settings", "path"),
            ("sliding_layers", "sliding_window"),
        ):
            if getattr(self, needed) is None:
                refuse_unused(self, "model", [key], f"without model.{needed}")
        lists = {"sliding_layers": self.sliding_layers, "moe.dense_layers": self.moe.dense_layers}
        for key, layers in lists.items():
            if (last := max(layers or [0])) >= self.num_layers:
                raise ValueError(
                    f"model.{key} has layer {last}, and the last is {self.num_layers - 1}."
                )
        if self.vocab_size and (self.pad_token_id or 0) >= self.vocab_size:
            raise ValueError(
                f"model.pad_token_id={self.pad_token_id} is past the vocabulary, {self.vocab_size}."
            )
        self._check_heads()
        self._check_rope()
        self._check_feed_forward()

    def _check_heads(self) -> None:
        heads = self.num_attention_heads
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(
                f"model.num_attention_heads={heads} does not divide model.hidden_size="
                f"{self.hidden_size}. Change one of them, or set model.head_dim."
            )
        if heads % self.key_value_heads:
            raise ValueError(
                f"model.num_query_groups={self.num_query_groups} does not divide "
                f"model.num_attention_heads={heads}. Choose from {listed_divisors(heads)}."
            )
        if self.latent.kv_rank and (self.key_value_heads != heads or self.qk_norm != "none"):
            raise ValueError(
                "model.latent (MLA) has keys for every head, and already has norms. "
                "Add model.num_query_groups=null model.qk_norm=none."
            )

    def _check_rope(self) -> None:
        size = self.rotary_dim
        if size % 2 or not 0 < size <= self.head_size:
            key, limit = "head_dim", ""
            if self.latent.kv_rank:
                key, limit = "latent.rope_dim", f", at most the head's {self.head_size}"
            raise ValueError(
                f"RoPE needs an even head size, and it is {size}. "
                f"Set model.{key} to an even number{limit}."
            )
        if self.rope.scaling.kind == "yarn" and self.rope.theta <= 1:
            raise ValueError("model.rope.scaling.kind=yarn needs a model.rope.theta above 1.")
        if self.rope.scaling.kind in ("llama3", "yarn") and self.original_context_length is None:
            raise ValueError(
                f"model.rope.scaling.kind={self.rope.scaling.kind} needs the context length "
                "before scaling. Set model.rope.scaling.original_max_position_embeddings."
            )

    def _check_feed_forward(self) -> None:
        moe, layers = self.moe, self.num_layers
        if self.ffn_hidden_size and self.expansion_ratio:
            raise ValueError(
                "model.ffn_hidden_size and model.expansion_ratio both give the width. "
                "Set one of them to null."
            )
        if moe.num_experts and not self.moe_layers:
            raise ValueError(
                f"model.moe.first_dense_layers, dense_every and moe_every leave no MoE among "
                f"model.num_layers={layers}. For a dense model, set model.moe.num_experts=0."
            )
        if (moe.dense_every or 0) > layers:
            raise ValueError(
                f"model.moe.dense_every={moe.dense_every} makes none of model.num_layers={layers} "
                f"dense. Choose from 2 to {layers}, or null."
            )
        if self.upcycle and not moe.num_experts:
            raise ValueError("model.upcycle=true needs model.moe.num_experts, such as 8.")
        unused = self._ffn_width and moe.ffn_hidden_size and len(self.moe_layers) == layers
        if unused and not self.upcycle:
            key = "ffn_hidden_size" if self.ffn_hidden_size else "expansion_ratio"
            raise NoEffect(
                f"model.{key}",
                "where no layer is dense, and the experts set their width. Add "
                "model.moe.ffn_hidden_size=null to make it theirs",
            )


@dataclass(frozen=True)
class KernelsConfig:
    """Implementations of the fused operations. See [how auto chooses](gpu.md#kernel-selection)."""

    attention: Literal["auto", "torch", "cudnn", "flash", "flash3", "efficient"] = "auto"
    """The [attention kernel](gpu.md#attention) on a GPU. `torch` leaves the choice to SDPA."""
    norm: Literal["auto", "torch", "compiled", "triton"] = "auto"
    """RMSNorm, with the residual add before it."""
    rope: Literal["auto", "torch", "compiled", "triton"] = "auto"
    """QK norm and RoPE."""
    router: Literal["auto", "torch", "triton"] = "auto"
    """From the router's logits to its top-k experts, their weights and its auxiliary losses."""
    permute: Literal["auto", "torch", "triton"] = "auto"
    """The permute before the dispatch all-to-all, and the unpermute after the combine."""
    loss: Literal["auto", "torch", "triton"] = "auto"
    """Cross-entropy and its gradient."""
