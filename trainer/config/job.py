"""A config that has been checked against a machine and its data: what every rank is handed."""

import math
from dataclasses import dataclass, replace

from meshmoe.trainer.config.fields import DeviceType, Precision
from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.stages import Stages


@dataclass(frozen=True)
class Job:
    """The fields after `config` are the values that it may leave open."""

    config: RunConfig
    layout: Layout
    device_type: DeviceType
    precision: Precision
    steps: int
    micro_batch_size: int
    separates_documents: bool
    reasons: tuple[str, ...] = ()  # the planner's lines, if it chose the layout
    kernel_lines: tuple[str, ...] = ()  # what each `auto` kernel has become, after a trial

    @property
    def micro_batches(self) -> int:
        share = self.config.train.global_batch_size // self.layout.size("data")
        return share // self.micro_batch_size

    @property
    def param_dtype(self) -> Precision:
        wish = self.config.fsdp_plan.param_dtype
        return self.precision if wish == "auto" else wish

    @property
    def balance_ranks(self) -> int:
        """How many consecutive ranks pool their counts. Those that share a sequence always do."""
        scope, layout = self.config.model.moe.lbl_process_group, self.layout
        groups = {
            "expert_group": layout.expert * layout.expert_tensor,
            "global_group": layout.stage,
        }
        ranks = scope if isinstance(scope, int) else groups.get(scope, 1)
        return math.lcm(ranks, layout.size("sequence"))

    @property
    def stages(self) -> Stages:
        return self.config.parallel.stages(self.config.model.num_layers)

    @property
    def precisions(self) -> set[str]:
        """Those in which a module may compute."""
        plan = self.config.fsdp_plan
        if plan.cast_forward_inputs:
            return {self.precision, self.param_dtype}
        return {self.precision, plan.output_dtype or self.precision}

    @property
    def lowest_precision(self) -> Precision:
        """The one with the fewest digits that a weight, activation or gradient passes through."""
        plan = self.config.fsdp_plan
        used = self.precision, plan.param_dtype, plan.reduce_dtype, plan.output_dtype
        return "bf16" if "bf16" in used else "fp16" if "fp16" in used else "fp32"

    @property
    def scales_loss(self) -> bool:
        """Whether gradients pass through fp16 anywhere."""
        plan = self.config.fsdp_plan
        return "fp16" in (self.precision, plan.param_dtype, plan.reduce_dtype, plan.output_dtype)

    def logs_at(self, step: int) -> bool:
        return step in (1, self.steps) or step % self.config.train.log_every == 0

    def evaluates_at(self, step: int) -> bool:
        every = self.config.eval.every
        return bool(every) and (step % every == 0 or step == self.steps)

    def saves_at(self, step: int) -> bool:
        return step == self.steps or self.config.checkpoint.due_at(step)

    def pauses_at(self, step: int) -> bool:
        """Whether the host waits for this step's results. On a CPU that costs nothing."""
        traced = self.config.profile.steps
        if self.device_type == "cpu" or (step in traced) != (step + 1 in traced):
            return True
        return self.logs_at(step) or self.evaluates_at(step) or self.saves_at(step)

    def in_folder(self, run_dir: str) -> "Job":
        return replace(self, config=replace(self.config, run_dir=run_dir))

    def resolved_config(self) -> RunConfig:
        """The config with every open value filled in, as the run's folder records it."""
        config, layout = self.config, self.layout
        train = replace(
            config.train,
            steps=self.steps,
            tokens=None,
            epochs=None,
            micro_batch_size=self.micro_batch_size,
        )
        parallel = replace(
            config.parallel,
            world_size=layout.world_size,
            data_parallel_size=layout.size("data"),
            fully_shard_parallel_size=layout.fsdp,
            expert_fully_shard_parallel_size=layout.expert_fsdp,
        )
        return replace(
            config,
            device=self.device_type,
            precision=self.precision,
            train=train,
            parallel=parallel,
        )
