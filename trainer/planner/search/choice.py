"""Defines a candidate layout: a value for all that the planner may choose."""

from dataclasses import replace
from typing import Any, NamedTuple

from meshmoe.trainer.config.layout import KEYS, Sizes
from meshmoe.trainer.config.parallel import Searched
from meshmoe.trainer.config.plans import RecomputePlanConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.stages import Stages

# The config key that pins each of these. The other settings are pinned unless auto or null.
PINS: dict[Searched, str] = {
    "pipeline": KEYS["pipeline"],
    "tensor": KEYS["tensor"],
    "ulysses": KEYS["ulysses"],
    "ring": KEYS["ring"],
    "expert": KEYS["expert"],
    "expert_tensor": KEYS["expert_tensor"],
    "dispatcher": "ep_plan.dispatcher",
    "overlap": "ep_plan.overlap_microbatches",
    "redundant_experts": "ep_plan.redundant_experts",
    "recompute": "recompute_plan",
    "vision_kind": "vision_plan.kind",
    "vision_tensor": "vision_plan.tensor_parallel_size",
    "vision_ulysses": "vision_plan.ulysses_parallel_size",
}
_LAYERS = ["layers.{*}"]


class Recompute(NamedTuple):
    """The activation checkpointing that the cost model knows: of entire layers, one at a time."""

    kind: str  # none, selective or full
    layers: int | None = None  # only the first so many

    @staticmethod
    def of(plan: RecomputePlanConfig) -> "Recompute":
        """Return the nearest to a plan, erring towards more memory."""
        if plan.apply_modules != _LAYERS or plan.kind == "offload":
            return Recompute("none")
        return Recompute(plan.kind, plan.num_layers if plan.method == "block" else None)

    @staticmethod
    def describes(plan: RecomputePlanConfig) -> bool:
        """Return whether the cost model follows this plan exactly."""
        return Recompute.of(plan).plan() == plan

    def plan(self) -> RecomputePlanConfig:
        if self.kind == "none":
            return RecomputePlanConfig()
        plan = RecomputePlanConfig("full" if self.kind == "full" else "selective", list(_LAYERS))
        return replace(plan, method="block", num_layers=self.layers) if self.layers else plan

    def overrides(self) -> list[str]:
        overrides = [f"recompute_plan={self.kind}"]
        if self.layers:
            overrides += ["recompute_plan.method=block", f"recompute_plan.num_layers={self.layers}"]
        return overrides


class Choice(NamedTuple):
    """A candidate layout. The options for each field depend only on the fields before it."""

    pipeline: int
    tensor: int
    ulysses: int
    ring: int
    stages: Stages
    micro_batch: int
    expert: int
    expert_tensor: int
    dispatcher: str
    overlap: bool
    redundant_experts: int
    fsdp: int
    expert_fsdp: int
    keep_gathered: bool
    recompute: Recompute

    @staticmethod
    def of(config: RunConfig) -> "Choice":
        """Return the layout of a resolved config, such as a run's folder records."""
        parallel, sizes = config.parallel, config.parallel.sizes
        assert config.train.micro_batch_size is not None
        assert isinstance(sizes.fsdp, int) and isinstance(sizes.expert_fsdp, int)
        return Choice(
            sizes.pipeline,
            sizes.tensor,
            sizes.ulysses,
            sizes.ring,
            parallel.stages(config.model.num_layers),
            config.train.micro_batch_size,
            sizes.expert,
            sizes.expert_tensor,
            config.ep_plan.dispatcher,
            config.ep_plan.overlap_microbatches,
            config.ep_plan.spare_slots,
            sizes.fsdp,
            sizes.expert_fsdp,
            parallel.keep_weights_gathered is True,
            Recompute.of(config.recompute_plan),
        )

    @property
    def sizes(self) -> Sizes:
        return Sizes(**{axis: getattr(self, axis) for axis in Sizes._fields[1:]})

    def _parallel_keys(self, world_size: int) -> dict[str, object]:
        keys: dict[str, object] = {"parallel.world_size": world_size}
        keys |= {KEYS[axis]: getattr(self, axis) for axis in Sizes._fields[1:]}
        keys["parallel.keep_weights_gathered"] = self.keep_gathered
        if self.pipeline > 1:
            counts = self.stages.layer_counts
            keys["parallel.pipeline_schedule"] = self.stages.schedule
            keys["parallel.virtual_pipeline_size"] = len(counts) // self.pipeline
            if len(set(counts)) > 1:
                keys["parallel.layers_per_stage"] = list(counts)
        return keys

    def _ep_plan_keys(self) -> dict[str, Any]:
        if self.expert == 1:  # the others do nothing
            return {"dispatcher": self.dispatcher}
        return {
            "dispatcher": self.dispatcher,
            "overlap_microbatches": self.overlap,
            "redundant_experts": self.redundant_experts,
        }

    def applied(self, config: RunConfig, world_size: int) -> RunConfig:
        """Return `config` with this layout, and nothing left to search."""
        keys = {k.partition(".")[2]: v for k, v in self._parallel_keys(world_size).items()}
        searches = "recompute" in config.parallel.search
        return replace(
            config,
            parallel=replace(config.parallel, **keys, search=[]),  # type: ignore[arg-type]
            train=replace(config.train, micro_batch_size=self.micro_batch),
            ep_plan=replace(config.ep_plan, **self._ep_plan_keys()),
            recompute_plan=self.recompute.plan() if searches else config.recompute_plan,
        )

    def overrides(self, config: RunConfig, world_size: int) -> list[str]:
        """Return what to add to the command line of `config` to get the `applied` one."""
        keys = self._parallel_keys(world_size) | {"train.micro_batch_size": self.micro_batch}
        keys |= {f"ep_plan.{key}": value for key, value in self._ep_plan_keys().items()}
        typed = [f"{key}={str(value).lower().replace(' ', '')}" for key, value in keys.items()]
        known = self.recompute.plan() == config.recompute_plan
        if known or "recompute" in config.parallel.search:
            typed += self.recompute.overrides()
        return typed
