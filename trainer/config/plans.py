"""The four plans, which say how FSDP, EP, TP and activation checkpointing apply to the model.

`parallel` gives each axis its size, and a plan chooses the modules to which that axis applies, by
the patterns of patterns.py. A plan changes speed and memory, and not what is learnt.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Le

from meshmoe.models.config.fields import (
    Auto,
    Count,
    NonNegativeInt,
    PathOrUrl,
    Precision,
    Ranks,
    refuse_unused,
)

ALL_EXPERTS = "layers.{*}.moe.experts"
# Only this pairing of column- and row-parallel projections needs no communication between them
# (Shoeybi et al., 2019).
COLUMN_PARALLEL = (
    *("q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj"),
    *("dt_proj", "beta_proj", "gate_proj", "up_proj"),
)
ROW_PARALLEL = "o_proj", "down_proj"


@dataclass(frozen=True)
class FsdpPlanConfig:
    """Which modules FSDP all-gathers together, when, and in what precision."""

    apply_modules: list[str] = field(default_factory=lambda: ["layers.{*}"])
    """Each match is one FSDP unit. Parameters outside all matches belong to the root unit."""
    ignored_modules: list[str] = field(default_factory=list)
    """Modules that are replicated on every rank, outside FSDP. Their gradients are all-reduced once
    a step."""
    hook_modules: list[str] = field(default_factory=list)
    """Enclosing modules whose forward all-gathers every unit inside them, and reshards them
    afterwards."""
    param_dtype: Precision | Auto = "auto"
    """Precision in which weights are all-gathered. auto: `precision`."""
    reduce_dtype: Precision = "fp32"
    """Precision in which gradients are reduced over ranks."""
    output_dtype: Precision | None = None
    """Cast each unit's output to this, except the loss and the router's. null: no cast."""
    cast_forward_inputs: bool = False
    """Cast each unit's inputs, routing weights included, to `param_dtype`."""
    reshard_after_forward: bool | Auto = "auto"
    """Free a unit's unsharded weights between forward and backward. auto: where that saves
    memory."""
    num_to_forward_prefetch: NonNegativeInt = 1
    """Units that are all-gathered ahead of the running one, in the forward pass."""
    num_to_backward_prefetch: NonNegativeInt = 1
    """The same, in the backward pass."""
    pregather: bool = False
    """Start all-gathering the root and the first unit before the step's tokens are counted."""
    cpu_offload: bool = False
    """Keep sharded weights, gradients and optimizer state in host memory."""


@dataclass(frozen=True)
class EpPlanConfig:
    """Expert parallelism: where experts live and how tokens reach them."""

    apply_modules: list[str] = field(default_factory=lambda: [ALL_EXPERTS])
    """Experts that are distributed over the expert axis; a match selects the experts inside it.
    Other experts are sharded like dense weights."""
    apply_efsdp_modules: list[str] = field(default_factory=lambda: [ALL_EXPERTS])
    """Of those, the ones that are also sharded over the expert_fsdp axis, instead of replicated."""
    dispatcher: Literal["alltoall", "allgather", "mc2", "hierarchical", "megablocks"] = "alltoall"
    """How tokens are dispatched and combined. See [dispatchers](moe.md#dispatchers)."""
    num_chunks: Annotated[int, Ge(2), Le(1024)] = 2
    """Chunks into which `mc2` splits a micro-batch's tokens."""
    ranks_per_node: Ranks | Auto = "auto"
    """Ranks that `hierarchical` takes for a node. auto: the launcher's."""
    overlap_microbatches: bool = False
    """Run each micro-batch's dispatch and combine under another's computation. See
    [overlap](moe.md#overlapping-micro-batches)."""
    redundant_experts: Annotated[int, Ge(0), Le(1024)] | Auto = "auto"
    """Spare slots on each rank, for [replicas of hot experts](moe.md#redundant-experts). auto: 2
    on CPU ranks with enough work, and else 0."""
    load_from: PathOrUrl | None = None
    """A run or a checkpoint whose [expert load](planning.md#real-routing) the planner assumes."""
    backend: Literal["auto", "fused", "reference", "megablocks", "triton", "triton_no_tma"] = "auto"
    """The [backend](moe.md#backends) that runs the experts' GEMMs. auto: [by
    trial](gpu.md#kernel-selection)."""

    @property
    def spare_slots(self) -> int:
        """`redundant_experts`, of which there are none until a run has resolved `auto`."""
        return 0 if self.redundant_experts == "auto" else self.redundant_experts

    def __post_init__(self) -> None:
        if self.dispatcher != "mc2":
            refuse_unused(self, "ep_plan", ["num_chunks"], "without ep_plan=mc2")
        if self.dispatcher != "hierarchical":
            refuse_unused(self, "ep_plan", ["ranks_per_node"], "without ep_plan=hierarchical")
        if self.overlap_microbatches and self.dispatcher == "megablocks":
            raise ValueError(
                "ep_plan.overlap_microbatches cannot interrupt MegaBlocks' own all_to_alls. Use "
                "ep_plan=alltoall, with ep_plan.backend=megablocks for its GEMMs."
            )
        if self.spare_slots and self.backend == "megablocks":
            raise ValueError(
                "ep_plan.redundant_experts changes a rank's number of experts, which MegaBlocks "
                "fixes. Use ep_plan=alltoall with another ep_plan.backend."
            )
        if self.dispatcher == "megablocks" and self.backend != "megablocks":
            raise ValueError(
                f"ep_plan.dispatcher=megablocks runs its own backend, not {self.backend}. Use "
                "ep_plan=megablocks, or another dispatcher, such as alltoall."
            )


@dataclass(frozen=True)
class TpPlanConfig:
    """What tensor parallelism shards, besides the vocabulary. See [the axes](axes.md#tensor)."""

    colwise_parallel: list[str] = field(
        default_factory=lambda: [f"*.{name}" for name in COLUMN_PARALLEL]
    )
    """Column-parallel projections, whose output features are sharded."""
    rowwise_parallel: list[str] = field(
        default_factory=lambda: [f"*.{name}" for name in ROW_PARALLEL]
    )
    """Row-parallel projections, whose input features are sharded and whose outputs are summed over
    ranks."""
    sequence_parallel: list[str] = field(default_factory=lambda: ["*norm"])
    """Norms that run on a rank's slice of the sequence. With none, sequence parallelism is off."""


@dataclass(frozen=True)
class RecomputePlanConfig:
    """Activation checkpointing and offloading. See [memory](performance.md#memory)."""

    kind: Literal["full", "selective", "offload"] = "full"
    """What is done to the selected modules. Set by the preset."""
    apply_modules: list[str] = field(default_factory=list)
    """The selected modules. Of nested matches, the outermost counts."""
    method: Literal["uniform", "block"] = "uniform"
    """uniform: every layer, in groups of `num_layers`. block: only the first `num_layers`."""
    num_layers: Count = 1
    """Layers in a group, of which only the input is saved (`full` only); or layers in the block."""
    use_reentrant: bool = False
    """Use the reentrant variant of `torch.utils.checkpoint` (`full` only)."""

    @property
    def group_size(self) -> int:
        """How many consecutive layers are checkpointed as one region."""
        return self.num_layers if self.method == "uniform" else 1

    def __post_init__(self) -> None:
        if not self.apply_modules:
            keys = ["kind", "method", "num_layers", "use_reentrant"]
            reason = "while nothing is recomputed. Add recompute_plan=full, selective or offload"
            refuse_unused(self, "recompute_plan", keys, reason)
        if self.kind != "full":
            reason = f"with recompute_plan={self.kind}"
            refuse_unused(self, "recompute_plan", ["use_reentrant"], reason)
            if self.method == "uniform":
                reason += ", which has no groups. Add recompute_plan.method=block"
                refuse_unused(self, "recompute_plan", ["num_layers"], reason)
