from dataclasses import dataclass, field
from typing import Literal

from meshmoe.models.config.fields import (
    Fraction,
    NonNegative,
    Positive,
    refuse_idle,
)

MUON_ELEMENTS = 1 << 26  # orthogonalised at once, which bounds the temporaries


@dataclass(frozen=True)
class OptimizerConfig:
    """The update rule. Master weights and optimizer state are fp32."""

    kind: Literal["adamw", "sgd", "muon"] = "adamw"
    """Set by the preset."""
    lr: NonNegative = 0.003
    """Peak learning rate. `model.base_lr` and [trained weights](pretrained.md#defaults) bring
    their own default."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    momentum: Fraction = 0.0
    """Momentum of SGD and of Muon. `optimizer=muon` sets it to 0.95."""
    weight_decay: NonNegative = 0.1
    """Weight decay. `optimizer=sgd` sets it to 0."""
    no_decay: list[str] = field(default_factory=lambda: ["*norm"])
    """Patterns of the modules or parameters that do not decay."""

    def __post_init__(self) -> None:
        others = {"adamw": ["momentum"], "sgd": ["betas", "eps"], "muon": []}[self.kind]
        refuse_idle(self, "optimizer", others, f"with optimizer={self.kind}. Leave it out")
