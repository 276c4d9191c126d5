from dataclasses import dataclass, field
from typing import Literal

from meshmoe.models.config.fields import Count, refuse_idle


@dataclass(frozen=True)
class RecomputePlanConfig:
    """Activations that do not stay on the device. See [memory](performance.md#memory)."""

    kind: Literal["full", "selective", "offload"] = "full"
    """What is done to the chosen modules. Set by the preset."""
    apply_modules: list[str] = field(default_factory=list)
    """The chosen modules. Of nested matches, the outermost counts."""
    method: Literal["uniform", "block"] = "uniform"
    """uniform: every layer, in groups of `num_layers`. block: only the first `num_layers`."""
    num_layers: Count = 1
    """Layers in a group, which keeps one input (`full` only); or in the block."""
    use_reentrant: bool = False
    """Use the reentrant kind of `torch.utils.checkpoint` (`full` only)."""

    @property
    def group_size(self) -> int:
        return self.num_layers if self.method == "uniform" else 1

    def __post_init__(self) -> None:
        if not self.apply_modules:
            keys = ["kind", "method", "num_layers", "use_reentrant"]
            reason = "while nothing is recomputed. Add recompute_plan=full, selective or offload"
            refuse_idle(self, "recompute_plan", keys, reason)
        if self.kind != "full":
            reason = f"with recompute_plan={self.kind}"
            refuse_idle(self, "recompute_plan", ["use_reentrant"], reason)
            if self.method == "uniform":
                reason += ", which has no groups. Add recompute_plan.method=block"
                refuse_idle(self, "recompute_plan", ["num_layers"], reason)
