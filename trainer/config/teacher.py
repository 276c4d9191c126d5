"""Derives a distillation teacher's config and layout from its student's.

The teacher shares the student's token axes, so each rank's teacher logits meet the same tokens and
the same shard of the vocabulary. It has as many pipeline stages, so both heads lie on one rank. Its
experts take as much of the expert axes as divides them, and FSDP takes the rest.
"""

import math
from dataclasses import replace

from meshmoe.models.config import ModelConfig
from meshmoe.trainer.config.fine_tuning import ObjectiveConfig
from meshmoe.trainer.config.layout import Layout, with_replicated_heads
from meshmoe.trainer.config.parallel import ParallelConfig
from meshmoe.trainer.config.plans import EpPlanConfig, FsdpPlanConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.train import TrainConfig
from meshmoe.trainer.config.vision_plan import VisionPlanConfig
from meshmoe.trainer.errors import UserError


def _expert_sizes(teacher: ModelConfig, expert: int, expert_tensor: int) -> tuple[int, int]:
    if not teacher.moe_layers:
        return 1, 1
    return math.gcd(expert, teacher.moe.num_experts), math.gcd(expert_tensor, teacher.expert_width)


def teacher_layout(layout: Layout, teacher: ModelConfig) -> Layout:
    """Return the teacher's layout on the ranks of the student's."""
    expert, expert_tensor = _expert_sizes(teacher, layout.expert, layout.expert_tensor)
    spare = layout.expert * layout.expert_tensor // (expert * expert_tensor)
    sizes = {"expert": expert, "expert_tensor": expert_tensor, "kv_replicas": 1}
    layout = replace(layout, expert_fsdp=layout.expert_fsdp * spare, **sizes)
    return with_replicated_heads(layout, teacher)


def teacher_layer_counts(teacher: ModelConfig, stages: int) -> tuple[int, ...]:
    """Spread the teacher's layers evenly over the stages."""
    if teacher.num_layers < stages:
        raise UserError(
            f"objective.teacher has {teacher.num_layers} layers, and the pipeline {stages} stages. "
            "Use fewer stages."
        )
    return tuple((teacher.num_layers + stage) // stages for stage in range(stages))


def frozen_config(config: RunConfig, teacher: ModelConfig | None) -> RunConfig | None:
    """Return the config of the objective's frozen model, if it has one, without a layout."""
    if teacher is not None:
        parallel = ParallelConfig(sequence_parallel=config.parallel.sequence_parallel)
        return teacher_config(replace(config, parallel=parallel), teacher)
    return replace(config, objective=ObjectiveConfig()) if config.objective.kind == "dpo" else None


def teacher_config(config: RunConfig, teacher: ModelConfig) -> RunConfig:
    """Return the config under which the teacher runs. The student's patterns are not for it."""
    parallel, train = config.parallel, config.train
    expert, expert_tensor = _expert_sizes(
        teacher, parallel.expert_parallel_size, parallel.expert_tensor_parallel_size
    )
    if parallel.pipeline_parallel_size > 1:
        stages = len(parallel.stages(config.model.num_layers).layer_counts)
        counts = list(teacher_layer_counts(teacher, stages))
        parallel = replace(parallel, layers_per_stage=counts, layers_per_virtual_stage=None)
    else:
        parallel = replace(parallel, layers_per_stage=None, layers_per_virtual_stage=None)
    plan = config.ep_plan
    return RunConfig(
        seed=config.seed + 1,  # for a teacher that `verify` has shrunk
        model=teacher.without_fp8(),
        train=TrainConfig(seq_length=train.seq_length, global_batch_size=train.global_batch_size),
        parallel=replace(
            parallel,
            expert_parallel_size=expert,
            expert_tensor_parallel_size=expert_tensor,
            keep_weights_gathered=False,
        ),
        fsdp_plan=FsdpPlanConfig(cpu_offload=config.fsdp_plan.cpu_offload),
        ep_plan=replace(
            plan,
            overlap_microbatches=False,
            load_from=None,
            apply_modules=EpPlanConfig().apply_modules,
            apply_efsdp_modules=EpPlanConfig().apply_efsdp_modules,
        ),
        kernels=replace(config.kernels, fp8="auto", optimizer="auto"),
        vision_plan=config.vision_plan if teacher.vision else VisionPlanConfig(),
    )
