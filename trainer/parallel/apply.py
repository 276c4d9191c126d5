"""Applies the plans to a model, in order."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from meshmoe.models.attention.gqa import Attention, GroupedAttention
from meshmoe.models.basic import Linear, RMSNorm
from meshmoe.models.build import constructed, skeleton, use_kernels
from meshmoe.models.config import Span
from meshmoe.models.decoder import Decoder
from meshmoe.models.kernels.postponed import Postponed
from meshmoe.models.layers.parameters import fill_slice, parameter_specs
from meshmoe.models.moe.experts import Experts
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.config.recompute_plan import RecomputePlanConfig
from meshmoe.trainer.parallel.compile import compile_blocks
from meshmoe.trainer.parallel.context.attention import attention_core
from meshmoe.trainer.parallel.expert.apply import connect_experts, count_pool
from meshmoe.trainer.parallel.fsdp.resident import ResidentWeights, working_dtype
from meshmoe.trainer.parallel.fsdp.units import DTYPES, Units, share_buffers
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.parallel.pipeline.runtime import Pipeline
from meshmoe.trainer.parallel.pipeline.stage import Stage
from meshmoe.trainer.parallel.pipeline.tied import TiedEmbedding
from meshmoe.trainer.parallel.placement import Placement, place_all
from meshmoe.trainer.parallel.plans import Selection, select_modules
from meshmoe.trainer.parallel.recompute.checkpointing import (
    LastExperts,
    last_experts,
    recompute,
    recompute_in_groups,
)
from meshmoe.trainer.parallel.recompute.offload import offload
from meshmoe.trainer.parallel.recompute.selective import recompute_selectively
from meshmoe.trainer.parallel.shards import ParameterShard, local
from meshmoe.trainer.parallel.tensor.apply import connect_tensor_ranks, share_vocabulary

MakePipeline = Callable[[list[Stage], Job, Meshes, Selection], Pipeline]


def shard_model(job: Job, meshes: Meshes, given: Collection[str] = ()) -> ShardedModel:
    """The parameters that are `given` are left for the caller to fill."""
    model = planned_model(job, meshes)(Pipeline)
    for stage in model.stages:
        _initialise(stage, job, given)
    return model


def planned_model(job: Job, meshes: Meshes) -> Callable[[MakePipeline], ShardedModel]:
    """Applies the plans on the meta device. What it returns gives the model memory, unfilled."""
    whole = skeleton(job.config.model)
    selection = select_modules(whole, job.config)
    spans = job.stages.held_by(meshes["pipeline"].rank)
    planned = [_plan_stage(job, meshes, selection, index, span) for index, span in spans.items()]
    return partial(_allocated, job, meshes, whole, selection, planned)


def _allocated(
    job: Job,
    meshes: Meshes,
    whole: Decoder,
    selection: Selection,
    planned: list[Callable[[], Stage]],
    make_pipeline: MakePipeline,
) -> ShardedModel:
    config, stages = job.config, [allocate() for allocate in planned]
    pipeline = tied = None
    if job.layout.pipeline > 1:
        share_buffers(stage.units for stage in stages)
        pipeline = make_pipeline(stages, job, meshes, selection)
        tied = TiedEmbedding(stages, job.stages, meshes) if config.model.tie_embeddings else None
    shards = [one for stage in stages for one in stage.shards if not (tied and one is tied.copy)]
    dtypes = DTYPES[job.precision], DTYPES[config.fsdp_plan.reduce_dtype]
    compiled = config.train.compile or "compiled" in (config.kernels.norm, config.kernels.rope)
    return ShardedModel(whole, stages, shards, meshes, selection, pipeline, tied, *dtypes, compiled)


def _plan_stage(
    job: Job, meshes: Meshes, selection: Selection, index: int, span: Span
) -> Callable[[], Stage]:
    config, layout = job.config, job.layout
    # On meta, so that no rank ever holds more than its share.
    model = skeleton(config.model, span)
    selection, last = selection.within(model), last_experts(model)
    placements = place_all(model, job, selection)
    # The expert and tensor axes first: FSDP then cuts only what they leave this rank.
    for name, placement in placements.items():
        module, _, attribute = name.rpartition(".")
        trained = not is_within(name, selection.frozen)
        part = nn.Parameter(torch.empty(placement.module_shape, device="meta"), trained)
        model.get_submodule(module).register_parameter(attribute, part)
    postponed = Postponed() if job.stages.splits_backward else None
    _fill_seams(model, job, meshes, selection, postponed)

    wrapped = selection.units + selection.hooks
    if config.recompute_plan.kind != "selective":
        wrapped += selection.recomputed
    for name in wrapped:
        if isinstance(module_called := model.get_submodule(name), Linear | RMSNorm):
            module_called.alone = True
    # Compile innermost, so that no graph has to hold a wrapper, a hook or a collective.
    if config.train.compile:
        compile_blocks(model, wrapped, job)
    if layout.tensor > 1:
        connect_tensor_ranks(model, selection.tensor, meshes["tensor"])
    # Recompute inside FSDP: the backward pass's own gather then serves the second forward too.
    _apply_recompute_plan(model, config.recompute_plan, selection.recomputed, last, meshes.device)
    units = Units(model, job, meshes, selection)

    # Memory last, when each parameter has its final local shape.
    def allocate() -> Stage:
        shards = _materialise(model, job, meshes, placements)
        dtypes = {name: working_dtype(model, name, job) for name in units.left_out}
        return Stage(index, model, units, ResidentWeights(model, dtypes), shards, postponed)

    return allocate


def _fill_seams(
    model: Decoder, job: Job, meshes: Meshes, selection: Selection, postponed: Postponed | None
) -> None:
    share_vocabulary(model, meshes["tensor"])
    if model.head is not None:  # GPipe would keep a gradient of the head for every micro-batch
        model.head.backward_follows = job.stages.schedule != "gpipe"
    # Another stage, or reentrant recompute, would wait for a backward pass that autograd spares.
    model.backward_to_the_start = job.layout.pipeline > 1 or job.config.recompute_plan.use_reentrant
    if pool := count_pool(job, meshes):
        for router in model.routers().values():
            router.pool_counts = pool
    use_kernels(model, job.config.kernels)
    for name, module in model.named_modules():
        if isinstance(module, Experts):
            connect_experts(module, job.config, meshes, spread=name in selection.spread_experts)
        if isinstance(module, Attention):
            module.core = attention_core(meshes)
        if isinstance(module, GroupedAttention):
            projections = module.q_proj, module.k_proj, module.v_proj
            module.heads = [len(linear.weight) // module.head_size for linear in projections]
        if isinstance(module, Experts | Linear):
            module.postponed = postponed


def _materialise(
    model: Decoder, job: Job, meshes: Meshes, placements: dict[str, Placement]
) -> list[ParameterShard]:
    specs, shards = parameter_specs(model), []
    model.to_empty(device="cpu" if job.config.fsdp_plan.cpu_offload else meshes.device)
    for tensor in (*model.parameters(), *model.buffers()):
        if not isinstance(tensor, DTensor):  # FSDP brings only its own parameters to the device
            tensor.data = torch.zeros_like(tensor, device=meshes.device)
    for name, parameter in model.named_parameters():
        placement = placements[name]
        where = *placement.box(meshes.rank), *placement.replica(meshes.rank)
        shard = ParameterShard(name, specs[name], parameter, placement, *where)
        local(parameter)[shard.rows :].zero_()
        shards.append(shard)
    return shards


def _initialise(stage: Stage, job: Job, given: Collection[str]) -> None:
    model, seed = job.config.model, job.config.seed
    shards, buffers = {one.name: one for one in stage.shards}, dict(stage.module.named_buffers())
    for name, shard in shards.items():
        if name not in given:
            fill_slice(
                shard.weight,
                name,
                shard.spec,
                shape=shard.shape,
                offsets=shard.offsets,
                seed=seed,
                std=model.init_std,
            )
    for name, whole in constructed(model, stage.module.span, seed):
        if name in shards:
            shards[name].weight.copy_(shards[name].cut(whole))
        elif name in buffers:
            buffers[name].copy_(whole)


def _apply_recompute_plan(
    model: Decoder,
    plan: RecomputePlanConfig,
    names: list[str],
    last: LastExperts,
    device: torch.device,
) -> None:
    modules = [model.get_submodule(name) for name in names]
    if plan.kind == "selective":
        recompute_selectively(model, modules)
    elif plan.kind == "offload":
        offload(model, modules, device)
    elif plan.group_size > 1:
        recompute_in_groups(model, modules, plan.group_size, last, use_reentrant=plan.use_reentrant)
    else:
        for module in modules:
            recompute(module, last, use_reentrant=plan.use_reentrant)
