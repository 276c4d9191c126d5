"""`RunConfig`, the root of the config, and the checks that involve more than one section."""

from dataclasses import dataclass, field

from meshmoe.models.config import KernelsConfig, ModelConfig
from meshmoe.models.config.fields import (
    Auto,
    DeviceType,
    NoEffect,
    NonNegativeInt,
    PathOrUrl,
    Precision,
    fixed,
    free,
    refuse_unused,
    reported,
)
from meshmoe.trainer.config.data import DataConfig
from meshmoe.trainer.config.fine_tuning import LoraConfig, ObjectiveConfig
from meshmoe.trainer.config.layout import KEYS, require_divides
from meshmoe.trainer.config.operations import (
    CallbackConfig,
    CheckpointConfig,
    LaunchConfig,
    LoggerConfig,
    ProfileConfig,
)
from meshmoe.trainer.config.parallel import ClusterConfig, ParallelConfig
from meshmoe.trainer.config.plans import (
    EpPlanConfig,
    FsdpPlanConfig,
    RecomputePlanConfig,
    TpPlanConfig,
)
from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.config.train import EvalConfig, OptimizerConfig, ScheduleConfig, TrainConfig
from meshmoe.trainer.config.vision_plan import VisionPlanConfig


@dataclass(frozen=True)
class RunConfig:
    """The settings that belong to no section."""

    run_dir: PathOrUrl | None = free(None)
    """The run's folder. If it already holds a run, that run resumes. null: a new one under
    `runs/`."""
    seed: NonNegativeInt = fixed(0)
    """Seeds the initial weights and the order of the data."""
    device: DeviceType | Auto = free("auto")
    """auto: CUDA where there is a GPU."""
    precision: Precision | Auto = reported("auto")
    """The compute precision. auto: bf16 where the hardware supports it natively, else fp32."""
    callbacks: list[CallbackConfig] = free([])
    """[Your classes](callbacks.md) that are told of steps, evaluations and saves. Each is
    `module.Class`, or a `_target_` with its constructor's arguments beside it."""
    train: TrainConfig = field(default_factory=TrainConfig)
    model: ModelConfig = fixed(ModelConfig())
    parallel: ParallelConfig = free(ParallelConfig())
    fsdp_plan: FsdpPlanConfig = free(FsdpPlanConfig())
    ep_plan: EpPlanConfig = free(EpPlanConfig())
    kernels: KernelsConfig = free(KernelsConfig())
    tp_plan: TpPlanConfig = free(TpPlanConfig())
    recompute_plan: RecomputePlanConfig = free(RecomputePlanConfig())
    vision_plan: VisionPlanConfig = free(VisionPlanConfig())
    data: DataConfig = field(default_factory=DataConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    optimizer: OptimizerConfig = fixed(OptimizerConfig())
    schedule: ScheduleConfig = fixed(ScheduleConfig())
    eval: EvalConfig = free(EvalConfig())
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    launch: LaunchConfig = free(LaunchConfig())
    logger: LoggerConfig = free(LoggerConfig())
    profile: ProfileConfig = free(ProfileConfig())
    cluster: ClusterConfig = free(ClusterConfig())

    def __post_init__(self) -> None:
        if both := sorted(self.data.sources.keys() & self.eval.sets.keys()):
            raise ValueError(
                f"data.sources and eval.sets would both log eval_loss/{both[0]}. Rename one."
            )
        self._check_experts()
        self._check_fine_tuning()
        self.vision_plan.require_model(self.model.vision)
        if not self.model.vision:
            reason = "as the model has no vision encoder"
            refuse_unused(self.optimizer, "optimizer", ["vision_lr"], reason)
        if "schedule" not in self.parallel.search:  # the planner may split the layers unevenly
            self.stages()  # raises if the layers do not divide
        self._check_compile()
        self._check_fp8()
        if self.optimizer.cpu_offload and self.fsdp_plan.cpu_offload:
            raise ValueError(
                "optimizer.cpu_offload has nothing to move, as fsdp_plan.cpu_offload=true keeps "
                "all optimizer state on the host. Drop one."
            )
        if not self.optimizer.rounds and self.kernels.optimizer not in ("auto", "torch"):
            raise NoEffect(
                "kernels.optimizer",
                "while the optimizer's state and master are fp32. Set it to auto",
            )
        if self.kernels.router == "triton" and not self.model.moe.has_fused_routing:
            raise ValueError(
                "kernels.router=triton covers neither model.moe.capacity_factor nor a custom "
                "router. Use kernels.router=auto."
            )
        if (
            self.parallel.keep_weights_gathered is True
            and self.fsdp_plan.reshard_after_forward is True
        ):
            raise ValueError(
                "fsdp_plan.reshard_after_forward=true frees the weights that "
                "parallel.keep_weights_gathered=true (parallel=ddp or zero1) keeps. Drop one."
            )

    @property
    def fine_tunes(self) -> bool:
        """Whether the run starts from trained weights."""
        return bool(self.model.path or self.checkpoint.init_from)

    def stages(self) -> Stages:
        """Return the pipeline's stages. Without pipeline parallelism there is one."""
        stages = self.parallel.stages(self.model.num_layers)
        overlaps = self.ep_plan.overlap_microbatches and self.parallel.expert_parallel_size > 1
        return stages.overlapping() if overlaps else stages

    def _check_fine_tuning(self) -> None:
        if self.lora and self.train.freeze:
            raise ValueError(
                "train.freeze cannot be combined with LoRA, which freezes all but its adapters. "
                "Choose those with lora.apply_modules."
            )
        if self.lora and self.optimizer.kind == "muon":
            raise ValueError("optimizer=muon cannot train LoRA's adapters. Use optimizer=adamw.")
        if self.lora and self.model.has_custom_code:
            raise ValueError("LoRA cannot adapt a custom class. Use lora=none, and train.freeze.")
        if self.objective.kind == "dpo" and self.model.mtp.num_layers:
            raise ValueError(
                "objective=dpo cannot train model.mtp's layers, which would learn the rejected "
                "answers too. Set model.mtp.num_layers=0."
            )

    def _check_experts(self) -> None:
        experts, width = self.model.moe.num_experts, self.model.expert_width
        ep_size = self.parallel.expert_parallel_size
        etp_size = self.parallel.expert_tensor_parallel_size
        for key, size in ((KEYS["expert"], ep_size), (KEYS["expert_tensor"], etp_size)):
            if not experts and size > 1:
                raise ValueError(
                    f"{key}={size} has nothing to spread: model.moe.num_experts is 0. "
                    "Use parallel=fsdp, or set it to 1."
                )
        what = f"an expert's width, {width} (model.moe.ffn_hidden_size)"
        require_divides(KEYS["expert_tensor"], etp_size, what, width)
        if self.ep_plan.dispatcher == "megablocks" and self.model.moe.capacity_factor is not None:
            raise ValueError(
                "ep_plan=megablocks is dropless, and cannot honour model.moe.capacity_factor. Set "
                "that to null, or use another dispatcher, such as ep_plan=alltoall."
            )
        require_divides(KEYS["expert"], ep_size, f"model.moe.num_experts={experts}", experts)

    def _check_fp8(self) -> None:
        if self.model.fc_type != "fp8":
            if self.kernels.fp8 not in ("auto", "emulated"):
                raise NoEffect("kernels.fp8", "without model.fc_type=fp8. Set it to auto")
            return
        plan = self.fsdp_plan
        if self.lora:
            raise ValueError(
                "model.fc_type=fp8 cannot be combined with LoRA. Use model.fc_type=torch, and for "
                "a smaller base lora.base_dtype=nf4."
            )
        if self.ep_plan.backend == "megablocks":
            raise ValueError(
                "MegaBlocks has no FP8 GEMMs. Use ep_plan=alltoall for model.fc_type=fp8."
            )
        if "fp16" in (self.precision, plan.param_dtype, plan.output_dtype):
            raise ValueError(
                "model.fc_type=fp8 needs bf16 or fp32: its scales exceed fp16's range."
            )

    def _check_compile(self) -> None:
        if not self.train.compile:
            return
        if self.recompute_plan.use_reentrant:
            raise ValueError(
                "With train.compile=true, recompute_plan.use_reentrant=true would run a layer as "
                "two different programs, which may route differently. Drop one."
            )
        for name in ("norm", "rope", "router"):
            kernel = getattr(self.kernels, name)
            if kernel not in ("auto", "torch"):
                raise ValueError(
                    f"kernels.{name}={kernel} would not run, as train.compile=true fuses that "
                    "operation by itself. Drop one."
                )
        if self.profile.level == 2:
            raise ValueError(
                "profile.level=2 traces each module, and train.compile=true fuses them. Drop one."
            )
