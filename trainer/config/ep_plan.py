from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Le

from meshmoe.models.config.fields import refuse_idle

EVERY_EXPERT = "layers.{*}.moe.experts"


@dataclass(frozen=True)
class EpPlanConfig:
    """Where experts live and how tokens reach them. A match chooses the experts inside it."""

    apply_modules: list[str] = field(default_factory=lambda: [EVERY_EXPERT])
    """Experts that are spread over the expert axis. Others are sharded like dense weights."""
    apply_efsdp_modules: list[str] = field(default_factory=lambda: [EVERY_EXPERT])
    """Of those, the ones that are also sharded over the expert_fsdp axis, and not replicated."""
    dispatcher: Literal["alltoall", "allgather", "mc2", "megablocks"] = "alltoall"
    """How tokens travel. See [dispatchers](moe.md#dispatchers)."""
    num_chunks: Annotated[int, Ge(2), Le(1024)] = 2
    """Pieces into which `mc2` cuts a micro-batch's tokens."""
    backend: Literal["auto", "fused", "reference", "megablocks", "triton", "triton_no_tma"] = "auto"
    """The experts' [backend](moe.md#backends). auto: [by trial](gpu.md#kernel-selection)."""

    def __post_init__(self) -> None:
        if self.dispatcher != "mc2":
            refuse_idle(self, "ep_plan", ["num_chunks"], "without ep_plan=mc2")
        if self.dispatcher == "megablocks" and self.backend != "megablocks":
            raise ValueError(
                f"ep_plan.dispatcher=megablocks runs its own backend, not {self.backend}. Use "
                "ep_plan=megablocks, or one of the dispatchers alltoall, allgather and mc2."
            )
