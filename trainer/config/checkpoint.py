from dataclasses import dataclass

from meshmoe.models.config.fields import (
    Auto,
    Count,
    PathText,
    Whole,
    fixed,
    free,
)


@dataclass(frozen=True)
class CheckpointConfig:
    """Saving and resuming. See [checkpoints](checkpoints.md)."""

    every: Whole = free(100)
    """Steps between saves. 0: only the last step and a stop, which are always saved."""
    keep: Count | None = free(3)
    """How many of the newest checkpoints stay. null: all."""
    keep_every: Count | None = free(None)
    """Multiples of this step are milestones: saved, and never deleted."""
    background: bool | Auto = free("auto")
    """Write a copy in host memory while training goes on. auto: where there is room for one."""
    resume_from: PathText | None = fixed(None)
    """A checkpoint or a run, whose whole state this run continues until it has its own."""
    init_from: PathText | None = fixed(None)
    """The same, for the weights and the routers' bias only. The run starts at step 1."""

    def due_at(self, step: int) -> bool:
        return any(every and step % every == 0 for every in (self.every, self.keep_every))

    def __post_init__(self) -> None:
        if self.resume_from and self.init_from:
            raise ValueError(
                "checkpoint.resume_from and checkpoint.init_from both say where the run starts. "
                "Keep the first for the whole state, or the second for the weights only."
            )
