from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from trainer.config.fields import Auto, Count


@dataclass(frozen=True)
class ParallelConfig:
    """The ranks and their meshes. See [layouts](layouts.md)."""

    world_size: Count | Auto = "auto"
    """Ranks. auto: the launcher's, else every visible GPU, else the fewest that the sizes need."""
    data_parallel_size: Count | Auto = "auto"
    """Ranks that read different sequences. Derived, and checked if given."""
    fully_shard_parallel_size: Count | Literal["auto", "node"] = "auto"
    """Ranks that share one copy of the dense weights. auto: all of them; node: those of a node."""
    expert_parallel_size: Count = 1
    """Ranks over which a layer's experts are spread."""
    expert_fully_shard_parallel_size: Count | Literal["auto", "node"] = "auto"
    """Ranks that share one copy of an expert's weights. auto: all that remain."""
    keep_weights_gathered: bool | Auto = "auto"
    """Gather weights and reduce gradients once a step, not once a micro-batch (ZeRO-1).
    auto: where a step has several micro-batches and memory allows."""
    timeout_seconds: Annotated[float, Ge(1), Le(10_000_000)] = 600.0
    """How long a rank may stand still, or wait for another, before the run fails."""

    @property
    def sizes(self) -> dict[str, Any]:
        """By the names that `trainer.layout` gives the axes."""
        return {
            "data": None if self.data_parallel_size == "auto" else self.data_parallel_size,
            "fsdp": self.fully_shard_parallel_size,
            "expert": self.expert_parallel_size,
            "expert_fsdp": self.expert_fully_shard_parallel_size,
        }
