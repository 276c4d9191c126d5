"""Attention settings: RoPE, its long-context scaling, and multi-head latent attention (MLA)."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge

from meshmoe.models.config.fields import Count, NonNegative, Positive, Width, refuse_unused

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
}


@dataclass(frozen=True)
class RopeScaling:
    """Scales RoPE to a longer context. The keys have the names that transformers gives them."""

    kind: Literal["none", "linear", "llama3", "yarn"] = "none"
    """linear divides every frequency by `factor` (position interpolation, Chen et al., 2023).
    llama3 and yarn (Peng et al., 2023) divide the low frequencies and keep the high ones."""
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
    """yarn: multiplies the rotated part of queries and keys. null: 1 + 0.1 ln(factor), unless the
    next two keys are set."""
    mscale: NonNegative = 0.0
    """yarn, as in DeepSeek: the weight of that logarithm. It needs `mscale_all_dim`."""
    mscale_all_dim: NonNegative = 0.0
    """yarn, as in DeepSeek: the weight of that logarithm for all of an MLA head, rotated or not."""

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
    scaling: RopeScaling = field(default_factory=RopeScaling)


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
