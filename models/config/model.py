"""`ModelConfig`: the decoder's architecture, and the sizes that follow from it.

Every model family is a setting of this one config.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

from annotated_types import Ge, Gt, Le, MinLen

from meshmoe.models.config.attention import (
    AttentionShape,
    FullAttentionConfig,
    LatentConfig,
    RopeConfig,
    Rotary,
)
from meshmoe.models.config.checks import check_model
from meshmoe.models.config.fields import (
    MAX_MTP_LAYERS,
    Count,
    Layers,
    MixerName,
    NonNegativeInt,
    PathOrUrl,
    Positive,
    Size,
    Width,
    free,
    refuse_unused,
    reported,
)
from meshmoe.models.config.fp8 import Fp8Config
from meshmoe.models.config.moe import MoEConfig
from meshmoe.models.config.recurrent import DeltaNetConfig, MambaConfig, RecurrentShape
from meshmoe.models.config.vision import VisionConfig


class Span(NamedTuple):
    """The consecutive layers that one pipeline stage holds."""

    layers: range
    first: bool  # whether the stage also holds the embedding
    last: bool  # whether it also holds the final norm, the head and the MTP layers


@dataclass(frozen=True)
class MtpConfig:
    """[Multi-token prediction](models.md#multi-token-prediction) (MTP; DeepSeek-AI, 2024)."""

    num_layers: Annotated[int, Ge(0), Le(MAX_MTP_LAYERS)] = 0
    """Layers after the decoder's, each of which predicts one token further ahead."""
    loss_weight: Positive = 0.1
    """Weight of `mtp_loss`, their mean cross-entropy."""

    def __post_init__(self) -> None:
        if not self.num_layers:
            refuse_unused(self, "model.mtp", ["loss_weight"], "with model.mtp.num_layers=0")


@dataclass(frozen=True)
class ModelConfig:
    """The decoder. See [pretrained models](pretrained.md) and [custom models](own-models.md)."""

    path: PathOrUrl | None = None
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
    token_mixers: Annotated[list[MixerName], MinLen(1)] = field(
        default_factory=lambda: ["attention"]
    )
    """Each layer's token mixer. A list that is shorter than the model repeats."""
    single_sublayer: bool = False
    """A layer with a token mixer has no feed-forward part (Nemotron-H). Those are left to the
    layers whose mixer is `none`."""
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
    value_norm: bool = False
    """An RMSNorm without a weight on each value head (Gemma 4)."""
    attention_scale: Positive | None = None
    """Multiplies the attention scores. null: 1 / sqrt(`head_dim`)."""
    attention_gate: bool = False
    """Multiply attention's output by a sigmoid gate, before its projection (Qiu et al., 2025)."""
    attention_sinks: bool = False
    """Give each head a trained score that joins its softmax and has no value (gpt-oss)."""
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
    norm: Literal["rms", "zero_centered_rms", "layer"] = "rms"
    """The norm of the hidden states. zero_centered_rms scales by 1 + weight, in QK norm too
    (Qwen3-Next). layer is LayerNorm, with a bias."""
    norm_eps: Positive = 1e-6
    """Epsilon of every norm."""
    post_norms: bool = False
    """Also normalise each sublayer's output, before the residual add (Gemma)."""
    layer_scale: bool = False
    """Multiply each layer's output by a stored scalar, which is not trained (Gemma 4)."""
    embedding_scale: Positive = 1.0
    """Multiplies the embedding's output."""
    residual_scale: Positive = 1.0
    """Multiplies each sublayer's output, before the residual add."""
    logit_divisor: Positive = 1.0
    """Divides the logits."""
    logit_softcap: Positive | None = None
    """Bound the logits smoothly, as cap x tanh(logit / cap). null: no bound."""
    head_bias: bool = False
    """Give the output layer a bias."""
    fc_type: Literal["torch", "fp8"] = reported("torch")
    """fp8: the layers' matmuls and the experts' run in [FP8](fp8.md)."""
    _target_: str | None = None
    """A custom model, as `module.Class`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Arguments for its constructor. Any unknown key beside `_target_` goes here."""
    rope: RopeConfig = field(default_factory=RopeConfig)
    latent: LatentConfig = field(default_factory=LatentConfig)
    full_attention: FullAttentionConfig = field(default_factory=FullAttentionConfig)
    delta_net: DeltaNetConfig = field(default_factory=DeltaNetConfig)
    mamba: MambaConfig = field(default_factory=MambaConfig)
    moe: MoEConfig = field(default_factory=MoEConfig)
    mtp: MtpConfig = field(default_factory=MtpConfig)
    vision: VisionConfig = field(default_factory=VisionConfig)
    fp8: Fp8Config = reported(Fp8Config())

    @property
    def mtp_layers(self) -> range:
        """The indices of the MTP layers, which are numbered on from the decoder's."""
        return range(self.num_layers, self.num_layers + self.mtp.num_layers)

    @property
    def all_layers(self) -> range:
        """The indices of the decoder's layers and the MTP layers."""
        return range(self.mtp_layers.stop)

    def layers_in(self, span: Span) -> list[int]:
        """Return the layers of a pipeline stage. The last stage also has the MTP layers."""
        return [*span.layers, *(self.mtp_layers if span.last else ())]

    @property
    def last_stage_embeds(self) -> bool:
        """Whether the last pipeline stage needs the embedding too."""
        return self.tie_embeddings or self.mtp.num_layers > 0

    def mixer(self, layer: int) -> MixerName:
        """Return a layer's token mixer. An MTP layer's is always attention."""
        if layer >= self.num_layers:
            return "attention"
        return self.token_mixers[layer % len(self.token_mixers)]

    @property
    def attention_layers(self) -> list[int]:
        """The indices of the layers with softmax attention."""
        return [layer for layer in self.all_layers if self.mixer(layer) == "attention"]

    @property
    def recurrent_shapes(self) -> dict[str, RecurrentShape]:
        """The sizes of the recurrent mixers that the model has, by name."""
        shapes = {"delta_net": self.delta_net.shape, "mamba": self.mamba.shape}
        return {name: shape for name, shape in shapes.items() if name in self.token_mixers}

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
            return int(self.head_size * self.rope.fraction)
        return self.latent.rope_dim or self.head_size // 2

    @property
    def rotaries(self) -> list[Rotary]:
        """The RoPE tables: the model's, and then that of `full_attention`, if it differs."""
        rotated, full, theta = self.rotary_dim, self.full_attention, self.rope.theta
        first = Rotary(rotated if self.latent.kv_rank else self.head_size, rotated, rotated, theta)
        if (full.head_dim, full.rope_theta, full.rope_fraction) == (None, None, None):
            return [first]
        size = spread = full.head_dim or self.head_size
        if full.rope_fraction is None:
            rotated = spread = int(size * self.rope.fraction) // 2 * 2
        else:
            rotated = int(size * full.rope_fraction) // 2 * 2
        return [first, Rotary(size, rotated, spread, full.rope_theta or theta)]

    def attention_shape(self, layer: int) -> AttentionShape:
        """Return the sizes of a layer's attention, with `full_attention` applied."""
        size, kv_heads, full = self.head_size, self.key_value_heads, self.full_attention
        if self.window(layer) is not None:
            return AttentionShape(size, kv_heads, keys_as_values=False, rotary=0)
        size, kv_heads = full.head_dim or size, full.num_query_groups or kv_heads
        return AttentionShape(size, kv_heads, full.keys_as_values, len(self.rotaries) - 1)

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
        return self.sliding_window if slides and self.mixer(layer) == "attention" else None

    def revision_of(self, name: str | None) -> str | None:
        """Return the revision at which to read a hub name, such as the tokenizer's."""
        return self.revision if name == self.path else None

    def without_source(self) -> "ModelConfig":
        """Return this config without its reference to a pretrained model."""
        return replace(self, path=None, revision=None, ignore_settings=[])

    def without_mtp(self) -> "ModelConfig":
        """Return this config without its MTP layers, on which no logit depends."""
        return replace(self, mtp=MtpConfig())

    def without_fp8(self) -> "ModelConfig":
        """Return this config with plain matmuls. FP8 changes no stored weight."""
        return replace(self, fc_type="torch", fp8=Fp8Config())

    def without_vision(self) -> "ModelConfig":
        """Return this config without its vision encoder, on which no logit of text depends."""
        return replace(self, vision=VisionConfig())

    def takes_image_features(self, span: Span) -> bool:
        """Return whether a pipeline stage reads the vision encoder's output."""
        deepstack = len(self.vision.deepstack_layers)
        return bool(self.vision) and (span.first or any(n < deepstack for n in span.layers))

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

    def has_feed_forward(self, layer: int) -> bool:
        """Return whether a layer has experts or a dense MLP."""
        return not self.single_sublayer or layer >= self.num_layers or self.mixer(layer) == "none"

    @property
    def moe_layers(self) -> list[int]:
        """The indices of the layers that have experts. In an MoE, every MTP layer does."""
        moe = self.moe
        if not moe.num_experts:
            return []
        layers = [
            layer
            for layer in range(moe.first_dense_layers, self.num_layers)
            if (layer + 1) % moe.moe_every == 0
            and layer not in moe.dense_layers
            and not (moe.dense_every and (layer + 1) % moe.dense_every == 0)
            and self.has_feed_forward(layer)
        ]
        return [*layers, *self.mtp_layers]

    @property
    def mlp_layers(self) -> list[int]:
        """The indices of the layers that have a dense MLP."""
        sparse = set() if self.moe.parallel_dense else set(self.moe_layers)
        return [n for n in self.all_layers if self.has_feed_forward(n) and n not in sparse]

    def __post_init__(self) -> None:
        if self.fc_type != "fp8":
            refuse_unused(self.fp8, "model.fp8", vars(self.fp8), "without model.fc_type=fp8")
        check_model(self)
