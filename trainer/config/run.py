from dataclasses import dataclass, field

from meshmoe.models.config import KernelsConfig, ModelConfig
from meshmoe.models.config.fields import (
    Auto,
    PathText,
    Whole,
    fixed,
    free,
    reported,
)
from meshmoe.trainer.config.checkpoint import CheckpointConfig
from meshmoe.trainer.config.cluster import ClusterConfig
from meshmoe.trainer.config.data import DataConfig
from meshmoe.trainer.config.ep_plan import EpPlanConfig
from meshmoe.trainer.config.eval import EvalConfig
from meshmoe.trainer.config.fields import DeviceType, Precision
from meshmoe.trainer.config.fsdp_plan import FsdpPlanConfig
from meshmoe.trainer.config.launch import LaunchConfig
from meshmoe.trainer.config.layout import KEYS, require_divides
from meshmoe.trainer.config.logger import LoggerConfig
from meshmoe.trainer.config.optimizer import OptimizerConfig
from meshmoe.trainer.config.parallel import ParallelConfig
from meshmoe.trainer.config.profile import ProfileConfig
from meshmoe.trainer.config.recompute_plan import RecomputePlanConfig
from meshmoe.trainer.config.schedule import ScheduleConfig
from meshmoe.trainer.config.tp_plan import TpPlanConfig
from meshmoe.trainer.config.train import TrainConfig


@dataclass(frozen=True)
class RunConfig:
    """The run as a whole."""

    run_dir: PathText | None = free(None)
    """The run's folder. One that holds a run resumes it. null: a new one under `runs/`."""
    seed: Whole = fixed(0)
    """Decides the starting weights and the order of the data."""
    device: DeviceType | Auto = free("auto")
    """auto: CUDA where there is a GPU."""
    precision: Precision | Auto = reported("auto")
    """Precision of the computation. auto: bf16 where the hardware does it natively, else fp32."""
    train: TrainConfig = field(default_factory=TrainConfig)
    model: ModelConfig = fixed(ModelConfig())
    parallel: ParallelConfig = free(ParallelConfig())
    fsdp_plan: FsdpPlanConfig = free(FsdpPlanConfig())
    ep_plan: EpPlanConfig = free(EpPlanConfig())
    kernels: KernelsConfig = free(KernelsConfig())
    tp_plan: TpPlanConfig = free(TpPlanConfig())
    recompute_plan: RecomputePlanConfig = free(RecomputePlanConfig())
    data: DataConfig = field(default_factory=DataConfig)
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
        experts, size = self.model.moe.num_experts, self.parallel.expert_parallel_size
        by_width, width = self.parallel.expert_tensor_parallel_size, self.model.expert_width
        for key, ranks in ((KEYS["expert"], size), (KEYS["expert_tensor"], by_width)):
            if not experts and ranks > 1:
                raise ValueError(
                    f"{key}={ranks} has nothing to spread: model.moe.num_experts is 0. "
                    "Use parallel=fsdp, or set it to 1."
                )
        what = f"an expert's width, {width} (model.moe.ffn_hidden_size)"
        require_divides(KEYS["expert_tensor"], by_width, what, width)
        if "schedule" not in self.parallel.search:  # the planner may cut the layers unevenly
            self.parallel.stages(self.model.num_layers)
        if self.ep_plan.dispatcher == "megablocks" and self.model.moe.capacity_factor is not None:
            raise ValueError(
                "ep_plan=megablocks is dropless, and cannot honour model.moe.capacity_factor. Set "
                "that to null, or use one of ep_plan=alltoall, allgather and mc2."
            )
        what = f"model.moe.num_experts={experts}"
        require_divides("parallel.expert_parallel_size", size, what, experts)
        if self.train.compile and self.recompute_plan.use_reentrant:
            raise ValueError(
                "With train.compile=true, recompute_plan.use_reentrant=true would run a layer as "
                "two different programs, which may route differently. Drop one."
            )
        self._check_kernels()
        if self.train.compile and self.profile.level == 2:
            raise ValueError(
                "profile.level=2 traces each module, and train.compile=true fuses them. Drop one."
            )
        if (
            self.parallel.keep_weights_gathered is True
            and self.fsdp_plan.reshard_after_forward is True
        ):
            raise ValueError(
                "fsdp_plan.reshard_after_forward=true frees the weights that "
                "parallel.keep_weights_gathered=true (parallel=ddp or zero1) keeps. Drop one."
            )

    def _check_kernels(self) -> None:
        for name in ("norm", "rope", "router"):
            kernel = getattr(self.kernels, name)
            if self.train.compile and kernel not in ("auto", "torch"):
                raise ValueError(
                    f"kernels.{name}={kernel} would not run, as train.compile=true fuses that "
                    "operation by itself. Drop one."
                )
        if self.kernels.router == "triton" and not self.model.moe.has_fused_routing:
            raise ValueError(
                "kernels.router=triton covers neither model.moe.capacity_factor nor a router of "
                "your own. Use kernels.router=auto."
            )
