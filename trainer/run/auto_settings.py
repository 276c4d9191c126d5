"""Resolves the settings whose default depends on the layout, or on a rank's cores and memory."""

from dataclasses import replace

from meshmoe.launch.cpu import usable_cores
from meshmoe.launch.launcher import rank_from_environment
from meshmoe.models.config.fields import divisors
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.run.world_size import local_world_size

_LEAST_WORK_FOR_REPLICAS = 1 << 28  # multiply-adds of one expert matrix, in a layer on a rank
_STREAMED_MICRO_BATCHES = 4


def with_streamed_micro_batches(job: Job) -> Job:
    """By default, split a rank's batch where a trained encoder has ranks of its own.

    The two parts form a pipeline then, which only several micro-batches keep busy.
    """
    config, local_batch = job.config, job.micro_batches * job.micro_batch_size
    if config.train.micro_batch_size or job.layout.pipeline > 1 or not config.vision_plan.own_ranks:
        return job
    from meshmoe.trainer.parallel.blueprint import Blueprint

    if not Blueprint.of(job).trains_vision:
        return job
    sizes = [
        n for n in divisors(job.micro_batch_size) if local_batch // n >= _STREAMED_MICRO_BATCHES
    ]
    return replace(job, micro_batch_size=max(sizes, default=1))


def resolve_redundant_experts(job: Job) -> Job:
    """Turn replicas on where they have been measured to pay.

    That is on CPU ranks that have a core each, and enough work to hide two more collectives.
    """
    model, plan, layout = job.config.model, job.config.ep_plan, job.layout
    if plan.redundant_experts != "auto":
        return job
    hidden = model.moe.latent_size or model.hidden_size
    work = job.local_tokens * model.moe.top_k * hidden * model.expert_width
    pays = (
        job.device_type == "cpu"
        and layout.expert > 1
        and plan.backend != "megablocks"
        and work >= _LEAST_WORK_FOR_REPLICAS
        # Every rank must come to the same answer, so a launcher's are taken to have their cores.
        and (rank_from_environment() is not None or job.world_size <= usable_cores())
    )
    plan = replace(plan, redundant_experts=2 if pays else 0)
    return replace(job, config=replace(job.config, ep_plan=plan))


def resolve_keep_weights_gathered(job: Job) -> Job:
    """Resolve `auto`: keep FSDP's weights unsharded between micro-batches if memory allows."""
    parallel, plan = job.config.parallel, job.config.fsdp_plan
    if parallel.keep_weights_gathered != "auto":
        return job

    def with_setting(keep: bool) -> Job:
        resolved = replace(parallel, keep_weights_gathered=keep)
        return replace(job, config=replace(job.config, parallel=resolved))

    asked_to_reshard = plan.reshard_after_forward is True or plan.cpu_offload or plan.hook_modules
    if job.micro_batches == 1 or asked_to_reshard:
        return with_setting(False)
    from meshmoe.trainer.engine.memory import can_keep_weights_gathered, rank_memory

    memory = rank_memory(job.device_type, local_world_size(job))
    return with_setting(can_keep_weights_gathered(with_setting(True), memory))


def resolve_saved_patches(job: Job) -> Job:
    """Resolve `vision_plan.max_saved_patches=auto` from a rank's memory."""
    plan = job.config.vision_plan
    if not job.config.model.vision or plan.max_saved_patches != "auto":
        return job
    from meshmoe.trainer.engine.memory import rank_memory, saved_patches_within
    from meshmoe.trainer.parallel.blueprint import Blueprint

    if (layers := Blueprint.of(job).vision_backward_layers) is None:
        return job
    patches = saved_patches_within(job, layers, rank_memory(job.device_type, local_world_size(job)))
    plan = replace(plan, max_saved_patches=patches)
    return replace(job, config=replace(job.config, vision_plan=plan))
