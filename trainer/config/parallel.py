from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Le

from meshmoe.models.config.fields import Auto, Count, Layers, Whole
from meshmoe.trainer.config.fields import Ranks
from meshmoe.trainer.config.layout import KEYS, Sizes
from meshmoe.trainer.config.stages import ScheduleName, Stages, plan_stages

Searched = Literal[
    "pipeline",
    "tensor",
    "ulysses",
    "ring",
    "schedule",
    "micro_batch",
    "expert",
    "expert_tensor",
    "dispatcher",
    "sharding",
    "recompute",
]


@dataclass(frozen=True)
class ParallelConfig:
    """The ranks and their meshes. See [layouts](layouts.md) and [the axes](axes.md)."""

    world_size: Ranks | Auto = "auto"
    """Ranks. auto: the launcher's, else every visible GPU, else the fewest that the sizes need."""
    data_parallel_size: Ranks | Auto = "auto"
    """Ranks that read different sequences. Derived, and checked if given."""
    fully_shard_parallel_size: Ranks | Literal["auto", "node"] = "auto"
    """Ranks that share one copy of the dense weights. auto: all of them; node: those of a node."""
    expert_parallel_size: Ranks = 1
    """Ranks over which a layer's experts are spread."""
    expert_fully_shard_parallel_size: Ranks | Literal["auto", "node"] = "auto"
    """Ranks that share one copy of an expert's weights. auto: all that remain."""
    expert_tensor_parallel_size: Ranks = 1
    """Ranks over which each expert's width is cut."""
    tensor_parallel_size: Ranks = 1
    """Ranks over which heads, dense layers' width and the vocabulary are cut. See `tp_plan`."""
    sequence_parallel: bool = True
    """Between layers, a tensor rank holds only its share of the sequence."""
    ulysses_parallel_size: Ranks = 1
    """Ranks that share a sequence, and trade positions for heads in attention."""
    ring_attention_size: Ranks = 1
    """Ranks that share a sequence, and pass its keys and values round."""
    pipeline_parallel_size: Layers = 1
    """Ranks over which the layers are cut."""
    pipeline_schedule: ScheduleName | Auto = "auto"
    """See [schedules](axes.md#pipeline). auto: 1f1b, or with virtual stages interleaved_1f1b."""
    virtual_pipeline_size: Layers | None = None
    """Stages on each pipeline rank. null: as the next two keys or the schedule have it."""
    layers_per_virtual_stage: Count | None = None
    """Layers in each stage. null: an even share."""
    layers_per_stage: list[Whole] | None = None
    """For uneven stages: each one's layers, from the first to the last. Those two may have none."""
    keep_weights_gathered: bool | Auto = "auto"
    """Gather weights and reduce gradients once a step, not once a micro-batch (ZeRO-1).
    auto: where a step has several micro-batches and memory allows."""
    timeout_seconds: Annotated[float, Ge(1), Le(10_000_000)] = 600.0
    """How long a rank may stand still, or wait for another, before the run fails."""
    search: list[Searched] = field(default_factory=list)
    """What the [planner](planning.md) chooses. `parallel=auto` lists all that you have not set."""

    @property
    def sizes(self) -> Sizes:
        given = {axis: getattr(self, key.partition(".")[2]) for axis, key in KEYS.items()}
        return Sizes(**given)._replace(data=None if given["data"] == "auto" else given["data"])

    def stages(self, layers: int) -> Stages:
        return plan_stages(
            self.pipeline_parallel_size,
            layers,
            self.pipeline_schedule,
            virtual=self.virtual_pipeline_size,
            each=self.layers_per_virtual_stage,
            counts=self.layers_per_stage,
        )
