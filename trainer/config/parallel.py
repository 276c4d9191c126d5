"""The `parallel` section, which sizes each mesh axis, and the `cluster` that the planner sees."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Le

from meshmoe.models.config.fields import (
    Auto,
    Count,
    Layers,
    NonNegativeInt,
    PathText,
    Positive,
    Ranks,
)
from meshmoe.trainer.config.layout import KEYS, Sizes
from meshmoe.trainer.config.stages import ScheduleName, Stages, plan_stages

# What the planner can be asked to choose.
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
    "overlap",
    "redundant_experts",
    "sharding",
    "recompute",
    "vision_kind",
    "vision_tensor",
    "vision_ulysses",
    "vision",
]


@dataclass(frozen=True)
class ParallelConfig:
    """The ranks and their meshes. See [layouts](layouts.md) and [the axes](axes.md)."""

    world_size: Ranks | Auto = "auto"
    """Number of ranks. auto: the launcher's, else one for each visible GPU, else the fewest that
    the sizes need."""
    data_parallel_size: Ranks | Auto = "auto"
    """Data parallelism (DP): ranks that read different sequences. It is derived, and only checked
    if given."""
    fully_shard_parallel_size: Ranks | Literal["auto", "node"] = "auto"
    """FSDP: ranks over which one copy of the dense weights is sharded. auto: all of them; node:
    those of a node (HSDP)."""
    expert_parallel_size: Ranks = 1
    """Expert parallelism (EP): ranks over which a layer's experts are distributed."""
    expert_fully_shard_parallel_size: Ranks | Literal["auto", "node"] = "auto"
    """Ranks over which FSDP shards one copy of an expert's weights. auto: all that remain."""
    expert_tensor_parallel_size: Ranks = 1
    """Expert tensor parallelism (ETP): ranks over which each expert's width is sharded."""
    tensor_parallel_size: Ranks = 1
    """Tensor parallelism (TP): ranks over which heads, dense FFNs and the vocabulary are sharded.
    See `tp_plan`."""
    sequence_parallel: bool = True
    """Sequence parallelism: between layers, a tensor-parallel rank holds only its slice of the
    sequence."""
    ulysses_parallel_size: Ranks = 1
    """Ulysses context parallelism: ranks that split a sequence, and all-to-all between positions
    and heads in attention."""
    ring_attention_size: Ranks = 1
    """Ring context parallelism: ranks that split a sequence, and pass its keys and values around a
    ring."""
    pipeline_parallel_size: Layers = 1
    """Pipeline parallelism (PP): ranks over which the layers are split."""
    pipeline_schedule: ScheduleName | Auto = "auto"
    """See [schedules](axes.md#pipeline). auto: 1f1b, or with virtual stages interleaved_1f1b."""
    virtual_pipeline_size: Layers | None = None
    """Virtual stages on each pipeline rank. null: derived from the next two keys, or from the
    schedule."""
    layers_per_virtual_stage: Count | None = None
    """Layers in each stage. null: the layers are split evenly."""
    layers_per_stage: list[NonNegativeInt] | None = None
    """For uneven stages: each stage's number of layers, in order. The first and the last may be
    0."""
    keep_weights_gathered: bool | Auto = "auto"
    """All-gather weights and reduce gradients once a step, not once a micro-batch (ZeRO-1). auto:
    where a step has several micro-batches and memory allows."""
    timeout_seconds: Annotated[float, Ge(1), Le(10_000_000)] = 600.0
    """How long a rank may make no progress, or wait for another, before the run fails."""
    search: list[Searched] = field(default_factory=list)
    """What the [planner](planning.md) chooses. `parallel=auto` lists all that you have not set."""

    @property
    def sizes(self) -> Sizes:
        """The requested size of each axis."""
        given = {axis: getattr(self, key.partition(".")[2]) for axis, key in KEYS.items()}
        if given["data"] == "auto":
            given["data"] = None
        return Sizes(**given)

    def stages(self, layers: int) -> Stages:
        """Return how a model of this many layers is split into pipeline stages."""
        return plan_stages(
            self.pipeline_parallel_size,
            layers,
            self.pipeline_schedule,
            virtual=self.virtual_pipeline_size,
            each=self.layers_per_virtual_stage,
            counts=self.layers_per_stage,
        )


@dataclass(frozen=True)
class ClusterConfig:
    """The machines that the [planner](planning.md) plans for. Nothing else reads these keys."""

    gpu: str | None = None
    """The GPUs' name. null: this machine's devices, or those of `calibration`."""
    nodes: Ranks | Auto = "auto"
    """Number of nodes. auto: the launcher's, else the fewest that `parallel.world_size` or the
    sizes that you set need."""
    devices_per_node: Ranks | Auto = "auto"
    """Ranks on a node. auto: one for each visible GPU, else the fewest CPU ranks that the sizes
    that you set need."""
    memory_bytes: Count | Auto = "auto"
    """One device's memory. auto: the GPU's, or the host's divided among its ranks."""
    reserved_bytes: NonNegativeInt | Auto = "auto"
    """The part of that memory that a plan leaves free. auto: 5%, and on GPUs 3 GiB more (a tenth
    at most), or on a single GPU 1 GiB more."""
    flops: Positive | None = None
    """A device's peak FLOP/s in bf16 or fp16. null, here and in the next four keys: measure it."""
    fp32_flops: Positive | None = None
    """The same in fp32."""
    memory_bandwidth: Positive | None = None
    """Peak bytes a second between a device and its memory."""
    node_bandwidth: Positive | None = None
    """Peak bytes a second that a device sends to others of its node."""
    network_bandwidth: Positive | None = None
    """Peak bytes a second that a device sends to other nodes."""
    fp8_flops: Positive | None = None
    """The peak in FP8, beside `flops`. null: the planner takes FP8 to be emulated."""
    calibration: PathText | None = None
    """A file from `meshmoe plan +calibrate=FILE`. Its measurements replace the peaks."""
