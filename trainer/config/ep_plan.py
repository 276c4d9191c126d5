from dataclasses import dataclass, field
from typing import Literal

EVERY_EXPERT = "layers.{*}.moe.experts"


@dataclass(frozen=True)
class EpPlanConfig:
    """Where experts live and how tokens reach them. A match chooses the experts inside it."""

    apply_modules: list[str] = field(default_factory=lambda: [EVERY_EXPERT])
    """Experts that are spread over the expert axis. Others are sharded like dense weights."""
    apply_efsdp_modules: list[str] = field(default_factory=lambda: [EVERY_EXPERT])
    """Of those, the ones that are also sharded over the expert_fsdp axis, and not replicated."""
    dispatcher: Literal["alltoall"] = "alltoall"
    """How tokens travel."""
    backend: Literal["fused", "reference"] = "fused"
    """How a rank computes its experts: grouped matrix products, or a plain loop."""
