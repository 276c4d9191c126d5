from dataclasses import dataclass
from typing import Literal

from meshmoe.models.config.fields import (
    Count,
    Whole,
    refuse_idle,
)
from meshmoe.trainer.config.fields import Ratio


@dataclass(frozen=True)
class ScheduleConfig:
    """The learning rate over time. See [training](training.md#schedules)."""

    kind: Literal["cosine", "wsd", "constant"] = "cosine"
    """Set by the preset."""
    warmup_steps: Whole = 10
    """Steps over which the rate rises in a line to its peak. For trained weights, a tenth of the
    run, up to 100."""
    decay_steps: Count | None = None
    """Length of the decay. null: all after the warm-up for `cosine`, the last fifth for `wsd`."""
    decay_shape: Literal["cosine", "linear", "sqrt"] | None = None
    """null: cosine for `cosine`, linear for `wsd`."""
    min_lr_ratio: Ratio = 0.1
    """Where the decay ends, as a share of the peak."""

    def __post_init__(self) -> None:
        if self.kind == "constant":
            decay = ["decay_steps", "decay_shape", "min_lr_ratio"]
            refuse_idle(self, "schedule", decay, "with schedule=constant, which never decays")
