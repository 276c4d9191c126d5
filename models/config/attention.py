import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge

from meshmoe.models.config.fields import Count, NonNegative, Positive, Width, refuse_idle

_ORIGINAL = "original_max_position_embeddings"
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
    """Stretches the rotary positions over a longer context. The keys are transformers' own."""

    kind: Literal["none", "linear", "llama3", "yarn"] = "none"
    """linear slows every frequency. llama3 and yarn slow the low ones, and leave the high ones."""
    factor: Annotated[float, Ge(1)] = 1.0
    """How many times slower."""
    original_max_position_embeddings: Count | None = None
    """The length before the stretch. null: `model.max_position_embeddings`."""
    low_freq_factor: Positive = 1.0
    """llama3: a frequency with fewer turns than this in the original length is slowed in full."""
    high_freq_factor: Positive = 4.0
    """llama3: one with more turns than this is left alone."""
    beta_slow: Positive = 1.0
    """yarn: as `low_freq_factor`."""
    beta_fast: Positive = 32.0
    """yarn: as `high_freq_factor`."""
    truncate: bool = True
    """yarn: round those two bounds outwards, to whole frequencies."""
    attention_factor: Positive | None = None
    """yarn: multiplies what is rotated. null: 1 + 0.1 ln(factor), or as the next two have it."""
    mscale: NonNegative = 0.0
    """yarn, as in DeepSeek: with `mscale_all_dim`, the weight of that logarithm."""
    mscale_all_dim: NonNegative = 0.0
    """yarn, as in DeepSeek: its weight for all of a latent attention's head, rotated or not."""

    def gain(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(self.factor)

    @property
    def amplitude(self) -> float:
        if self.kind != "yarn" or self.attention_factor:
            return self.attention_factor or 1.0
        if self.mscale and self.mscale_all_dim:
            return self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return self.gain(1)

    def __post_init__(self) -> None:
        idle = [key for key in vars(self) if key not in ("kind", *SCALING_KEYS[self.kind])]
        refuse_idle(self, "model.rope.scaling", idle, f"with model.rope.scaling.kind={self.kind}")
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("model.rope.scaling.low_freq_factor must be below high_freq_factor.")
        if self.beta_slow > self.beta_fast:
            raise ValueError("model.rope.scaling.beta_slow cannot be above beta_fast.")


@dataclass(frozen=True)
class RopeConfig:
    """Rotary positions."""

    theta: Positive = 10000.0
    """Base of the rotary frequencies."""
    scaling: RopeScaling = field(default_factory=RopeScaling)


@dataclass(frozen=True)
class LatentConfig:
    """Latent attention (DeepSeek): each head's keys and values come from one narrow vector."""

    kv_rank: Width | None = None
    """The size of that vector. null: ordinary attention."""
    q_rank: Width | None = None
    """The same for the queries. null: they come from the stream itself."""
    rope_dim: Count | None = None
    """The part of `head_dim` that is rotated. All heads share that of the key. null: half."""
    value_dim: Width | None = None
    """Size of a value head. null: `head_dim`."""
    interleaved: bool = True
    """Rotate neighbouring elements as pairs, and not the two halves."""

    def __post_init__(self) -> None:
        if self.kv_rank is None:
            refuse_idle(self, "model.latent", vars(self), "without model.latent.kv_rank")
