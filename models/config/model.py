from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

from annotated_types import Gt, Le, MinLen

from meshmoe.models.config.attention import LatentConfig, RopeConfig
from meshmoe.models.config.fields import (
    Count,
    Layers,
    NoEffect,
    PathText,
    Positive,
    Size,
    Whole,
    Width,
    free,
    refuse_idle,
    sizes_that_divide,
)
from meshmoe.models.config.moe import MoEConfig


class Span(NamedTuple):
    """A part of the decoder."""

    layers: range
    first: bool  # it starts with the embedding
    last: bool  # it ends with the head


@dataclass(frozen=True)
class ModelConfig:
    """The decoder. See [pretrained models](pretrained.md) and [your own](own-models.md)."""

    path: PathText | None = None
    """A Hugging Face name or folder. Its config sets every key that you do not."""
    revision: Annotated[str, MinLen(1)] | None = None
    """A branch, tag or commit of that name. null: `main`. The run records the commit."""
    ignore_settings: list[str] = free([])
    """Keys of that config to pass over, where meshmoe would refuse them."""
    upcycle: bool = False
    """Start the experts as copies of a dense model's feed-forward layers."""
    hidden_size: Width = 128
    """Width of the residual stream."""
    num_layers: Layers = 2
    """Decoder layers."""
    num_attention_heads: Width = 4
    """Query heads."""
    num_query_groups: Width | None = 2
    """Key-value heads. null: one for each query head."""
    head_dim: Width | None = None
    """Size of a head. null: `hidden_size / num_attention_heads`."""
    qk_norm: Literal["head", "all_heads", "none"] = "head"
    """An RMSNorm on queries and keys: over each head (Qwen3), or over all together (OLMoE)."""
    attention_bias: Literal["none", "qkv", "all"] = "none"
    """Which of attention's projections have a bias."""
    sliding_window: Count | None = None
    """A token sees this many tokens, itself included. null: all before it."""
    sliding_layers: list[Whole] | None = None
    """The layers that have that window, counting from 0. null: all."""
    max_position_embeddings: Count | None = None
    """The context that an export declares, if that is longer than `train.seq_length`."""
    ffn_hidden_size: Width | None = None
    """Width of dense layers, and of experts that give none. null: see `expansion_ratio`."""
    expansion_ratio: Annotated[float, Gt(0), Le(1024)] | None = None
    """The same, over `hidden_size`. With neither, a dense layer is as wide as a token's experts."""
    vocab_size: Size | None = None
    """Rows of the embedding. null: the data's vocabulary."""
    make_vocab_size_divisible_by: Width = free(64)
    """A tensor rank's rows are padded to a multiple of this. It changes nothing that is learnt."""
    tie_embeddings: bool = False
    """Use the embedding as the output layer."""
    pad_token_id: Whole | None = None
    """Looking this token up gives its embedding no gradient, as in transformers."""
    init_std: Positive = 0.02
    """Standard deviation of every matrix at the start."""
    base_lr: Positive | None = free(None)
    """The `optimizer.lr` that suits this shape from scratch, for a run that gives none."""
    norm_eps: Positive = 1e-6
    """Epsilon of every RMSNorm."""
    _target_: str | None = None
    """Your own model, as `module.Class`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """For its constructor. Any key beside `_target_` that is not one of ours goes here."""
    rope: RopeConfig = field(default_factory=RopeConfig)
    latent: LatentConfig = field(default_factory=LatentConfig)
    moe: MoEConfig = field(default_factory=MoEConfig)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def key_value_heads(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def rotated_size(self) -> int:
        """Of a head."""
        if self.latent.kv_rank is None:
            return self.head_size
        return self.latent.rope_dim or self.head_size // 2

    @property
    def value_size(self) -> int:
        return self.latent.value_dim or self.head_size

    @property
    def unstretched_length(self) -> int | None:
        return self.rope.scaling.original_max_position_embeddings or self.max_position_embeddings

    def window(self, layer: int) -> int | None:
        slides = self.sliding_layers is None or layer in self.sliding_layers
        return self.sliding_window if slides else None

    def revision_of(self, name: str | None) -> str | None:
        """Return the revision at which to read a hub name, such as the tokenizer's."""
        return self.revision if name == self.path else None

    def without_source(self) -> "ModelConfig":
        return replace(self, path=None, revision=None, ignore_settings=[])

    @property
    def has_own_code(self) -> bool:
        return bool(self._target_ or self.moe.router._target_)

    def without_own_code(self) -> "ModelConfig":
        router = replace(self.moe.router, _target_=None, arguments={})
        return replace(self, _target_=None, arguments={}, moe=replace(self.moe, router=router))

    @property
    def _given_width(self) -> int | None:
        if self.expansion_ratio is None:
            return self.ffn_hidden_size
        return max(1, round(self.expansion_ratio * self.hidden_size))

    @property
    def expert_width(self) -> int:
        return self.moe.ffn_hidden_size or self._given_width or max(1, self.hidden_size // 2)

    @property
    def shared_width(self) -> int:
        """Of all shared experts together."""
        return self.moe.num_shared_experts * (self.moe.shared_ffn_hidden_size or self.expert_width)

    @property
    def dense_width(self) -> int:
        return self._given_width or self.moe.top_k * self.expert_width + self.shared_width

    @property
    def moe_layers(self) -> list[int]:
        moe = self.moe
        return [
            layer
            for layer in range(moe.first_dense_layers, self.num_layers if moe.num_experts else 0)
            if (layer + 1) % moe.moe_every == 0
            and layer not in moe.dense_layers
            and not (moe.dense_every and (layer + 1) % moe.dense_every == 0)
        ]

    def __post_init__(self) -> None:
        for key, other in (
            ("arguments", "_target_"),
            ("revision", "path"),
            ("ignore_settings", "path"),
            ("sliding_layers", "sliding_window"),
        ):
            if getattr(self, other) is None:
                refuse_idle(self, "model", [key], f"without model.{other}")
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
        self._check_positions()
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
                f"model.num_attention_heads={heads}. Choose from {sizes_that_divide(heads)}."
            )
        if self.latent.kv_rank and (self.key_value_heads != heads or self.qk_norm != "none"):
            raise ValueError(
                "model.latent gives each head its own keys, and has norms of its own. "
                "Add model.num_query_groups=null model.qk_norm=none."
            )

    def _check_positions(self) -> None:
        if (size := self.rotated_size) % 2 or not 0 < size <= self.head_size:
            key = "latent.rope_dim" if self.latent.kv_rank else "head_dim"
            most = f", at most the head's {self.head_size}" * bool(self.latent.kv_rank)
            raise ValueError(
                f"Rotary positions need an even head size, and it is {size}. "
                f"Set model.{key} to an even number{most}."
            )
        if self.rope.scaling.kind == "yarn" and self.rope.theta <= 1:
            raise ValueError("model.rope.scaling.kind=yarn needs a model.rope.theta above 1.")
        if self.rope.scaling.kind in ("llama3", "yarn") and self.unstretched_length is None:
            raise ValueError(
                f"model.rope.scaling.kind={self.rope.scaling.kind} needs the length before the "
                "stretch. Set model.rope.scaling.original_max_position_embeddings."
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
        idle = self._given_width and moe.ffn_hidden_size and len(self.moe_layers) == layers
        if idle and not self.upcycle:
            key = "ffn_hidden_size" if self.ffn_hidden_size else "expansion_ratio"
            raise NoEffect(
                f"model.{key}",
                "where no layer is dense, and the experts have a width of their own. Add "
                "model.moe.ffn_hidden_size=null to make it theirs",
            )
