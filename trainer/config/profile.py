from dataclasses import dataclass, fields
from typing import Annotated

from annotated_types import Ge, Le

from meshmoe.models.config.fields import Count, refuse_idle


@dataclass(frozen=True)
class ProfileConfig:
    """A Chrome trace of some steps, for each rank. See [profiling](performance.md#profiling)."""

    step_start: Count | None = None
    """The first step that is traced. null: off."""
    step_end: Count | None = None
    """The last step that is traced. null: the same as the first."""
    level: Annotated[int, Ge(0), Le(2)] = 1
    """0: the named ranges and GPU kernels. 1: operators too. 2: a range for every module too."""
    with_cpu: bool = True
    """Trace the host, whose ranges the shares need. false is for a GPU: kernels only."""
    with_stack: bool = False
    """Trace Python's calls."""
    with_memory: bool = False
    """Trace allocations."""
    record_shapes: bool = False
    """Note the shapes of each operator's inputs."""

    @property
    def steps(self) -> range:
        if self.step_start is None:
            return range(0)
        return range(self.step_start, (self.step_end or self.step_start) + 1)

    def __post_init__(self) -> None:
        if self.step_start is None:
            keys = [key.name for key in fields(self)]
            refuse_idle(self, "profile", keys, "without profile.step_start")
        elif not self.steps:
            raise ValueError(
                f"profile.step_end={self.step_end} is before profile.step_start={self.step_start}."
            )
        if not self.with_cpu:
            keys = ["level", "with_stack", "record_shapes"]
            refuse_idle(self, "profile", keys, "with profile.with_cpu=false")
        if self.level == 0:
            refuse_idle(self, "profile", ["record_shapes"], "at profile.level=0")
