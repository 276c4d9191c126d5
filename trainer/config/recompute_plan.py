from dataclasses import dataclass, field

from trainer.config.fields import refuse_idle


@dataclass(frozen=True)
class RecomputePlanConfig:
    """Activations that are computed again in the backward pass, and not kept."""

    apply_modules: list[str] = field(default_factory=list)
    """Modules that keep only their inputs. Of nested matches, the outermost counts."""
    use_reentrant: bool = False
    """Use the reentrant kind of `torch.utils.checkpoint`."""

    def __post_init__(self) -> None:
        if not self.apply_modules:
            reason = "while nothing is recomputed. Add recompute_plan=full"
            refuse_idle(self, "recompute_plan", ["use_reentrant"], reason)
