"""Settings of the recurrent token mixers: Gated DeltaNet and Mamba-2."""

from dataclasses import dataclass
from typing import NamedTuple

from meshmoe.models.config.fields import Count, NonNegative, Positive, Width, listed_divisors


class RecurrentShape(NamedTuple):
    """The sizes of either mixer, in the terms of linear attention."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_kernel: int


@dataclass(frozen=True)
class DeltaNetConfig:
    """Gated DeltaNet (Yang et al., 2024). See [hybrid models](models.md#hybrid-models)."""

    num_key_heads: Width = 4
    """Query and key heads."""
    num_value_heads: Width = 4
    """Value heads, each with a state of its own."""
    key_dim: Width = 32
    """Size of a query or key head."""
    value_dim: Width = 32
    """Size of a value head."""
    conv_kernel: Count = 4
    """Tokens that the short convolution spans."""

    @property
    def shape(self) -> RecurrentShape:
        heads = self.num_key_heads, self.num_value_heads
        return RecurrentShape(*heads, self.key_dim, self.value_dim, self.conv_kernel)

    def __post_init__(self) -> None:
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(
                f"model.delta_net.num_key_heads={self.num_key_heads} does not divide "
                f"model.delta_net.num_value_heads={self.num_value_heads}. "
                f"Choose from {listed_divisors(self.num_value_heads)}."
            )


@dataclass(frozen=True)
class MambaConfig:
    """Mamba-2 (Dao and Gu, 2024). See [hybrid models](models.md#hybrid-models)."""

    num_heads: Width = 8
    """Heads, each with a state of its own."""
    head_dim: Width = 32
    """Size of a head."""
    state_size: Width = 32
    """Size of the state for each element of a head."""
    num_groups: Width = 4
    """Groups of heads that share the matrices B and C, and a norm."""
    conv_kernel: Count = 4
    """Tokens that the short convolution spans."""
    conv_bias: bool = True
    """Give the convolution a bias."""
    dt_min: NonNegative = 0.0
    """The step size is clamped to at least this."""
    dt_max: Positive | None = None
    """The step size is clamped to at most this. null: no limit."""

    @property
    def shape(self) -> RecurrentShape:
        heads = self.num_groups, self.num_heads
        return RecurrentShape(*heads, self.state_size, self.head_dim, self.conv_kernel)

    def __post_init__(self) -> None:
        if self.num_heads % self.num_groups:
            raise ValueError(
                f"model.mamba.num_groups={self.num_groups} does not divide model.mamba.num_heads="
                f"{self.num_heads}. Choose from {listed_divisors(self.num_heads)}."
            )
        if self.dt_max is not None and self.dt_min >= self.dt_max:
            raise ValueError("model.mamba.dt_min must be below dt_max.")
