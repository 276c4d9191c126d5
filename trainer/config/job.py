"""`Job`: a config that has been checked against the machine and the data. Every rank gets one."""

import functools
import math
from dataclasses import dataclass, replace

from meshmoe.models.config import ModelConfig
from meshmoe.models.config.fields import DeviceType, Precision
from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.config.plans import FsdpPlanConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.config.teacher import teacher_config, teacher_layout


@dataclass(frozen=True)
class TeacherModel:
    """The model that `objective.teacher` names, with the student's vocabulary size."""

    model: ModelConfig
    path: str | None  # a checkpoint's own folder. None: `verify` has shrunk it, and it is random.
    revision: str | None = None  # the commit of a hub name


@dataclass(frozen=True)
class Job:
    """A config, and the resolved values of what it may leave as `auto` or null."""

    config: RunConfig
    layout: Layout  # the decoder's
    device_type: DeviceType
    precision: Precision
    steps: int
    micro_batch_size: int
    separates_documents: bool
    reasons: tuple[str, ...] = ()  # the planner's explanation, if it chose the layout
    kernel_lines: tuple[str, ...] = ()  # which kernel each `auto` resolved to
    teacher: TeacherModel | None = None
    trains: bool = True  # if not, the model is only run: by `meshmoe eval`, or as a teacher
    trains_on_images: bool = False

    @property
    def world_size(self) -> int:
        """The number of ranks, with any that only the vision encoder has."""
        return self.layout.world_size + self.config.vision_plan.own_ranks

    @functools.cached_property
    def vision_layout(self) -> Layout:
        """The vision encoder's layout, on the ranks from `first_vision_rank` on."""
        return self.config.vision_plan.encoder_layout(self.layout)

    @property
    def first_vision_rank(self) -> int:
        return self.world_size - self.vision_layout.world_size

    @property
    def micro_batches(self) -> int:
        """How many micro-batches a rank runs in a step, once any ramp has ended."""
        local_batch = self.config.train.global_batch_size // self.layout.size("data")
        return local_batch // self.micro_batch_size

    @property
    def local_tokens(self) -> int:
        """How many of a micro-batch's tokens a rank routes in the MoE layer."""
        tokens = self.micro_batch_size * self.config.train.seq_length
        return max(1, tokens // self.layout.size("sequence"))

    @property
    def param_dtype(self) -> Precision:
        """The precision in which FSDP all-gathers weights."""
        requested = self.config.fsdp_plan.param_dtype
        return self.precision if requested == "auto" else requested

    @property
    def balance_ranks(self) -> int:
        """How many consecutive ranks all-reduce their counts for the load-balancing loss."""
        scope, layout = self.config.model.moe.lbl_process_group, self.layout
        groups = {
            "expert_group": layout.expert * layout.expert_tensor,
            "global_group": layout.stage,
        }
        ranks = scope if isinstance(scope, int) else groups.get(scope, 1)
        # Ranks that split a sequence always count together.
        return math.lcm(ranks, layout.size("sequence"))

    @property
    def stages(self) -> Stages:
        """The pipeline's stages. Without pipeline parallelism there is one."""
        return self.config.stages()

    @property
    def precisions(self) -> set[str]:
        """The precisions in which a module may compute."""
        plan = self.config.fsdp_plan
        if plan.cast_forward_inputs:
            return {self.precision, self.param_dtype}
        return {self.precision, plan.output_dtype or self.precision}

    @property
    def is_fp8(self) -> bool:
        return self.config.model.fc_type == "fp8"

    @property
    def lowest_precision(self) -> Precision:
        """The precision with the shortest mantissa that a weight, activation or gradient has.

        FP8 is only for a matmul's operands, and counts as the bf16 that holds their values.
        """
        plan = self.config.fsdp_plan
        used = self.precision, plan.param_dtype, plan.reduce_dtype, plan.output_dtype
        if "bf16" in (*used, self.config.optimizer.master_dtype) or self.is_fp8:
            return "bf16"
        return "fp16" if "fp16" in used else "fp32"

    @property
    def scales_loss(self) -> bool:
        """Whether the loss is scaled, as it is if gradients pass through fp16 anywhere."""
        plan = self.config.fsdp_plan
        return "fp16" in (self.precision, plan.param_dtype, plan.reduce_dtype, plan.output_dtype)

    def logs_at(self, step: int) -> bool:
        return step in (1, self.steps) or step % self.config.train.log_every == 0

    def evaluates_at(self, step: int) -> bool:
        """Return whether the run evaluates after this step. Step 0 is its start."""
        every, at_start = self.config.eval.every, self.config.eval.at_start
        if step == 0:
            return bool(every) and self.config.fine_tunes if at_start == "auto" else at_start
        return bool(every) and (step % every == 0 or step == self.steps)

    def saves_at(self, step: int) -> bool:
        return step == self.steps or self.config.checkpoint.due_at(step)

    def pauses_at(self, step: int) -> bool:
        """Return whether the host synchronises with the device after this step.

        On a CPU that costs nothing, so it always does.
        """
        traced = self.config.profile.steps
        profiler_starts_or_stops = (step in traced) != (step + 1 in traced)
        if self.device_type == "cpu" or profiler_starts_or_stops:
            return True
        return self.logs_at(step) or self.evaluates_at(step) or self.saves_at(step)

    def teacher_job(self) -> "Job":
        """Return the job that runs the teacher, frozen, on this job's ranks and tokens."""
        assert self.teacher is not None
        config = teacher_config(self.config, self.teacher.model)
        layout = teacher_layout(self.layout, self.teacher.model)
        return replace(self, config=config, layout=layout, teacher=None, trains=False)

    def vision_job(self) -> "Job":
        """Return the job under which the vision encoder is sharded. It stays gathered in a step."""
        plan = self.config.fsdp_plan
        kept = {key: getattr(plan, key) for key in ("param_dtype", "reduce_dtype", "cpu_offload")}
        parallel = replace(self.config.parallel, keep_weights_gathered=True)
        config = replace(self.config, parallel=parallel, fsdp_plan=FsdpPlanConfig(**kept))
        return replace(self, config=config, layout=self.vision_layout)

    def with_batch_size(self, size: int) -> "Job":
        """Return this job as it would be with one global batch size, and no ramp."""
        train = replace(self.config.train, global_batch_size=size, batch_size_ramp=[])
        return replace(self, config=replace(self.config, train=train))

    def in_folder(self, run_dir: str) -> "Job":
        """Return this job with its `run_dir` set."""
        return replace(self, config=replace(self.config, run_dir=run_dir))

    def resolved_config(self) -> RunConfig:
        """Return the config with the resolved values filled in, as the run's folder records it."""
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
            world_size=self.world_size,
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
