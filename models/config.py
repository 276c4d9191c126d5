"""The model's settings, as plain data. The string under a field is its entry in the manual."""

from dataclasses import dataclass, field
from typing import Annotated

from annotated_types import Ge, Gt

Count = Annotated[int, Ge(1)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]


@dataclass(frozen=True)
class RopeConfig:
    """Rotary positions."""

    theta: Positive = 10000.0
    """Base of the rotary frequencies."""


@dataclass(frozen=True)
class MoEConfig:
    """The mixture-of-experts layer."""

    num_experts: Count = 24
    """Routed experts in each layer."""
    top_k: Count = 2
    """Experts that each token visits."""
    ffn_hidden_size: Count = 64
    """Width of one expert."""
    balance_loss_weight: NonNegative = 0.01
    """Weight of the load-balancing loss, which is 1 when the load is even."""
    z_loss_weight: NonNegative = 0.001
    """Weight of the squared log-sum-exp of the router's logits."""

    def __post_init__(self) -> None:
        if self.top_k > self.num_experts:
            raise ValueError(
                f"model.moe.top_k={self.top_k} is more than model.moe.num_experts="
                f"{self.num_experts}. Choose a top_k from 1 to {self.num_experts}."
            )


@dataclass(frozen=True)
class ModelConfig:
    """The decoder."""

    hidden_size: Count = 128
    """Width of the residual stream."""
    num_layers: Count = 2
    """Decoder layers."""
    num_attention_heads: Count = 4
    """Query heads."""
    num_query_groups: Count | None = 2
    """Key-value heads. null: one for each query head."""
    head_dim: Count | None = None
    """Size of a head. null: `hidden_size / num_attention_heads`."""
    vocab_size: Count | None = None
    """Rows of the embedding. null: the data's vocabulary."""
    tie_embeddings: bool = False
    """Use the embedding as the output layer."""
    init_std: Positive = 0.02
    """Standard deviation of every matrix at the start."""
    norm_eps: Positive = 1e-6
    """Epsilon of every RMSNorm."""
    rope: RopeConfig = field(default_factory=RopeConfig)
    moe: MoEConfig = field(default_factory=MoEConfig)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def key_value_heads(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    def __post_init__(self) -> None:
        heads = self.num_attention_heads
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(
                f"model.num_attention_heads={heads} does not divide model.hidden_size="
                f"{self.hidden_size}. Change one of them, or set model.head_dim."
            )
        if heads % self.key_value_heads:
            fits = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
            raise ValueError(
                f"model.num_query_groups={self.num_query_groups} does not divide "
                f"model.num_attention_heads={heads}. Choose from {fits}."
            )
        if self.head_size % 2:
            raise ValueError(
                f"Rotary positions need an even head size, and it is {self.head_size}. "
                "Set model.head_dim to an even number."
            )
