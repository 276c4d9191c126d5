"""Attention settings: RoPE, its long-context scaling, and multi-head latent attention (MLA)."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from annotated_types import Ge

from meshmoe.models.config.fields import Count, NonNegative, Positive, Ratio, Width, refuse_unused

_ORIGINAL = "original_max_position_embeddings"
# The keys that each kind of scaling reads.
SCALING_KEYS = {
    "none": (),
    "linear": ("factor",),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", _ORIGINAL, "beta_fast", "beta_slow", "truncate"),
        *("attention_factor", "mscale", "mscale_all_dim"),
    ),
    "longrope": (_ORIGINAL, "short_factor", "long_factor", "attention_factor"),
}


class Rotary(NamedTuple):
    """One table of RoPE frequencies. Pair i has theta^(-2i / spread)."""

    size: int  # the elements that the table covers
    rotated: int  # those of them that are rotated. The other pairs are left as they are.
    spread: int
    theta: float


class AttentionShape(NamedTuple):
    """What may differ between the attention layers of one model."""

    head_size: int
    kv_heads: int
    keys_as_values: bool
    rotary: int  # an index into `ModelConfig.rotaries`


@dataclass(frozen=True)
class RopeScaling:
    """Scales RoPE to a longer context. The keys have the names that transformers gives them."""

    kind: Literal["none", "linear", "llama3", "yarn", "longrope"] = "none"
    """linear divides every frequency by `factor` (position interpolation, Chen et al., 2023).
    llama3 and yarn (Peng et al., 2023) divide the low frequencies and keep the high ones.
    longrope (Ding et al., 2024) divides each frequency by a factor of its own."""
    factor: Annotated[float, Ge(1)] = 1.0
    """The factor by which the context is extended."""
    original_max_position_embeddings: Count | None = None
    """The context length before scaling. null: `model.max_position_embeddings`."""
    low_freq_factor: Positive = 1.0
    """llama3: a frequency with fewer rotations than this over the original context is fully
    scaled."""
    high_freq_factor: Positive = 4.0
    """llama3: a frequency with more rotations than this is not scaled."""
    beta_slow: Positive = 1.0
    """yarn: the counterpart of `low_freq_factor`."""
    beta_fast: Positive = 32.0
    """yarn: the counterpart of `high_freq_factor`."""
    truncate: bool = True
    """yarn: round those two bounds outwards, to integer frequency indices."""
    attention_factor: Positive | None = None
    """yarn and longrope: multiplies the rotated part of queries and keys. null: for yarn, 1 + 0.1
    ln(factor), unless the next two keys are set."""
    mscale: NonNegative = 0.0
    """yarn, as in DeepSeek: the weight of that logarithm. It needs `mscale_all_dim`."""
    mscale_all_dim: NonNegative = 0.0
    """yarn, as in DeepSeek: the weight of that logarithm for all of an MLA head, rotated or not."""
    short_factor: list[Positive] = field(default_factory=list)
    """longrope: the factors for a sequence that fits the original context."""
    long_factor: list[Positive] = field(default_factory=list)
    """longrope: the factors for a longer sequence."""

    @property
    def needs_original_length(self) -> bool:
        return _ORIGINAL in SCALING_KEYS[self.kind]

    def gain(self, weight: float) -> float:
        """Return YaRN's attention scale, 1 + 0.1 * weight * ln(factor)."""
        return 1 + 0.1 * weight * math.log(self.factor)

    @property
    def amplitude(self) -> float:
        """The factor by which RoPE's cosines and sines are multiplied."""
        if self.attention_factor:
            return self.attention_factor
        if self.kind != "yarn":
            return 1.0
        if self.mscale and self.mscale_all_dim:
            return self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return self.gain(1)

    def __post_init__(self) -> None:
        unused = [key for key in vars(self) if key not in ("kind", *SCALING_KEYS[self.kind])]
        refuse_unused(
            self, "model.rope.scaling", unused, f"with model.rope.scaling.kind={self.kind}"
        )
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("model.rope.scaling.low_freq_factor must be below high_freq_factor.")
        if self.beta_slow > self.beta_fast:
            raise ValueError("model.rope.scaling.beta_slow cannot be above beta_fast.")


@dataclass(frozen=True)
class RopeConfig:
    """Rotary position embeddings (RoPE; Su et al., 2021)."""

    theta: Positive = 10000.0
    """Base of the RoPE frequencies."""
    fraction: Ratio = 1.0
    """The part of each head to which RoPE is applied. 0: no position embedding."""
    scaling: RopeScaling = field(default_factory=RopeScaling)


@dataclass(frozen=True)
class FullAttentionConfig:
    """How the layers without a sliding window differ from those with one (Gemma 4)."""

    head_dim: Width | None = None
    """Size of a head. null: `model.head_dim`."""
    num_query_groups: Width | None = None
    """Key-value heads. null: `model.num_query_groups`."""
    keys_as_values: bool = False
    """Take the values from the key projection, before its norm and RoPE."""
    rope_theta: Positive | None = None
    """Base of the RoPE frequencies. null: `model.rope.theta`."""
    rope_fraction: Ratio | None = None
    """Keep this part of a full head's frequencies, the highest (p-RoPE; Barbero et al., 2024).
    null: `model.rope.fraction` applies."""


@dataclass(frozen=True)
class LatentConfig:
    """Multi-head latent attention (MLA), from DeepSeek-V2 (DeepSeek-AI, 2024)."""

    kv_rank: Width | None = None
    """Size of the latent vector from which all keys and values are projected. null: ordinary
    attention (MHA or GQA)."""
    q_rank: Width | None = None
    """Size of the queries' latent vector. null: queries are projected from the hidden states."""
    rope_dim: Count | None = None
    """The part of `head_dim` to which RoPE is applied. All heads share that part of the key. null:
    half."""
    value_dim: Width | None = None
    """Size of a value head. null: `head_dim`."""
    interleaved: bool = True
    """RoPE pairs neighbouring elements, instead of an element from each half."""

    def __post_init__(self) -> None:
        if self.kv_rank is None:
            refuse_unused(self, "model.latent", vars(self), "without model.latent.kv_rank")
