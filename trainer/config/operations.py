"""The sections that operate a run: checkpoints, restarts, loggers, callbacks and the profiler."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from meshmoe.models.config.fields import (
    Auto,
    Count,
    NonNegativeInt,
    PathOrUrl,
    fixed,
    free,
    refuse_unused,
)


@dataclass(frozen=True)
class CheckpointConfig:
    """Saving and resuming. See [checkpoints](checkpoints.md)."""

    every: NonNegativeInt = free(100)
    """Steps between saves. 0: save only at the last step and on a stop request, as every run
    does."""
    keep: Count | None = free(3)
    """How many of the newest checkpoints are kept. null: all."""
    keep_every: Count | None = free(None)
    """Multiples of this step are milestones: saved, and never deleted."""
    background: bool | Auto = free("auto")
    """Save asynchronously, from a copy in host memory. auto: where there is room for the copy."""
    resume_from: PathOrUrl | None = fixed(None)
    """A checkpoint or a run from whose full state this run continues, until it has a checkpoint
    itself."""
    init_from: PathOrUrl | None = fixed(None)
    """The same, for only the weights and the routers' bias. The run starts at step 1."""

    def due_at(self, step: int) -> bool:
        """Return whether `every` or `keep_every` asks for a save at this step."""
        return any(every and step % every == 0 for every in (self.every, self.keep_every))

    def __post_init__(self) -> None:
        if self.resume_from and self.init_from:
            raise ValueError(
                "checkpoint.resume_from and checkpoint.init_from both say where the run starts. "
                "Keep the first for the full state, or the second for the weights only."
            )


@dataclass(frozen=True)
class LaunchConfig:
    """The ranks that meshmoe starts itself. See [failures](checkpoints.md#failures)."""

    max_restarts: NonNegativeInt = 0
    """How many times the ranks are restarted from the last checkpoint, after one dies or hangs."""


@dataclass(frozen=True)
class LoggerConfig:
    """Where metrics go, besides the console and `metrics.jsonl`."""

    kind: Literal["console", "wandb", "tensorboard"] = "console"
    """Set by the preset."""
    project: str = "meshmoe"
    """The wandb project."""
    entity: str | None = None
    """The wandb team or user. null: your default."""
    name: str | None = None
    """The run's name in wandb. null: its folder's name. In a sweep, the swept values are
    appended."""
    group: str | None = None
    """The run's group in wandb. null: in a sweep, the name of the sweep's folder."""
    tags: list[str] = field(default_factory=list)
    """The run's tags in wandb."""

    def __post_init__(self) -> None:
        if self.kind != "wandb":
            keys = ["project", "entity", "name", "group", "tags"]
            refuse_unused(self, "logger", keys, f"with logger={self.kind}. Use logger=wandb")


@dataclass(frozen=True)
class CallbackConfig:
    """One entry of `callbacks`."""

    _target_: str
    """A subclass of `meshmoe.Callback`, as `module.Class`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Arguments for its constructor. Any unknown key beside `_target_` goes here."""


@dataclass(frozen=True)
class ProfileConfig:
    """A Chrome trace of some steps, for each rank. See [profiling](performance.md#profiling)."""

    step_start: Count | None = None
    """The first step that is traced. null: off."""
    step_end: Count | None = None
    """The last step that is traced. null: the same as the first."""
    level: Annotated[int, Ge(0), Le(2)] = 1
    """0: the named ranges and GPU kernels. 1: also operators. 2: also a range for every module."""
    with_cpu: bool = True
    """Trace the host, which the time breakdown needs. false, on a GPU, traces only kernels."""
    with_stack: bool = False
    """Record Python call stacks."""
    with_memory: bool = False
    """Record memory allocations."""
    record_shapes: bool = False
    """Record the shapes of each operator's inputs."""

    @property
    def steps(self) -> range:
        """The steps that are traced."""
        if self.step_start is None:
            return range(0)
        return range(self.step_start, (self.step_end or self.step_start) + 1)

    def __post_init__(self) -> None:
        if self.step_start is None:
            keys = [key.name for key in fields(self)]
            refuse_unused(self, "profile", keys, "without profile.step_start")
        elif not self.steps:
            raise ValueError(
                f"profile.step_end={self.step_end} is before profile.step_start={self.step_start}."
            )
        if not self.with_cpu:
            keys = ["level", "with_stack", "record_shapes"]
            refuse_unused(self, "profile", keys, "with profile.with_cpu=false")
        if self.level == 0:
            refuse_unused(self, "profile", ["record_shapes"], "at profile.level=0")
