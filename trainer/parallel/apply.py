"""Applies the plans to the model, in order, to give this rank its shard.

Each pipeline stage is built on the meta device, with any adapters, and then:

1. converters replace the layers' matmuls;
2. the expert and tensor axes shrink the parameters to their local shapes;
3. each module is bound to its `Runtime`: dispatcher, attention core, tensor group. FP8 follows,
   as its scales need the local shapes;
4. wrappers go on, innermost first: compile, tensor-parallel collectives, recompute;
5. FSDP shards what is left.

Only then does the stage get memory, so no rank ever holds more than its shard. A vision encoder
takes the same steps under its own plan, in `vision/apply.py`.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from meshmoe.models.build import convert, custom_tensors
from meshmoe.models.decoder import Decoder
from meshmoe.models.kernels.wgrad import DeferredWgrads
from meshmoe.models.layers.module import wrap
from meshmoe.models.layers.parameters import initialise_buffers
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.plans import RecomputePlanConfig
from meshmoe.trainer.parallel.blueprint import Blueprint
from meshmoe.trainer.parallel.compile import compile_regions
from meshmoe.trainer.parallel.expert.overlap import pause_after_backward
from meshmoe.trainer.parallel.fp8 import apply_fp8
from meshmoe.trainer.parallel.fsdp.units import DTYPES, Units, share_buffers
from meshmoe.trainer.parallel.materialise import (
    bind_modules,
    initialise_shards,
    materialise,
    resident_weights,
    shrink_parameters,
)
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.parallel.pipeline.runtime import Pipeline
from meshmoe.trainer.parallel.pipeline.stage import Stage
from meshmoe.trainer.parallel.pipeline.tied import TiedEmbedding
from meshmoe.trainer.parallel.plans import Selection, select_modules
from meshmoe.trainer.parallel.recompute.checkpointing import (
    LastSummands,
    last_summands,
    recompute,
    recompute_in_groups,
)
from meshmoe.trainer.parallel.recompute.offload import offload
from meshmoe.trainer.parallel.recompute.selective import drop_cheap_results
from meshmoe.trainer.parallel.tensor.apply import tensor_wrappers
from meshmoe.trainer.parallel.vision.apply import planned_encoder

MakePipeline = Callable[[list[Stage], Job, Meshes, Selection], Pipeline]


def shard_model(job: Job, meshes: Meshes, given: Collection[str] = ()) -> ShardedModel:
    """Build and initialise this rank's shard. The caller must fill the `given` parameters."""
    model = planned_model(job, meshes)(Pipeline)
    for stage in model.stages:
        _initialise(stage, job, given)
    initialise_shards(model.vision_shards, job, given)
    return model


def planned_model(job: Job, meshes: Meshes) -> Callable[[MakePipeline], ShardedModel]:
    """Apply the plans on the meta device. Return a function that allocates the model, unfilled."""
    config, blueprint = job.config, Blueprint.of(job)
    selection = select_modules(blueprint.unsharded, config)
    spans = job.stages.held_by(meshes["pipeline"].rank) if meshes.is_member else {}
    planned = [
        _plan_stage(blueprint.stage(span), job, meshes, selection, index)
        for index, span in spans.items()
    ]
    encoder = planned_encoder(job, meshes, blueprint, selection) if config.model.vision else None

    def allocate(make_pipeline: MakePipeline) -> ShardedModel:
        stages = [allocate_stage() for allocate_stage in planned]
        vision = encoder() if encoder else None
        # The encoder comes first, so that a shard has the same index on all of its replicas.
        shards = list(vision.shards) if vision else []
        shards += [shard for stage in stages for shard in stage.shards]
        pipeline = tied = None
        if job.layout.pipeline > 1 and stages:
            share_buffers(stage.units for stage in stages)
            pipeline = make_pipeline(stages, job, meshes, selection)
            if config.model.last_stage_embeds:
                tied = TiedEmbedding(stages, job.stages, meshes)
                shards = [shard for shard in shards if shard is not tied.copy]
        return ShardedModel(
            meta_model=blueprint.unsharded,
            stages=stages,
            shards=shards,
            meshes=meshes,
            selection=selection,
            pipeline=pipeline,
            overlaps=job.stages.overlaps,
            tied=tied,
            vision=vision,
            dtype=DTYPES[job.precision],
            reduce_dtype=DTYPES[config.fsdp_plan.reduce_dtype],
            compiled=config.train.compile
            or "compiled" in (config.kernels.norm, config.kernels.rope),
        )

    return allocate


def _plan_stage(
    model: Decoder, job: Job, meshes: Meshes, selection: Selection, index: int
) -> Callable[[], Stage]:
    config, plan = job.config, job.config.recompute_plan
    selection, last = selection.within(model), last_summands(model)

    deferred = DeferredWgrads() if job.stages.splits_backward else None
    if deferred is not None:
        convert(model, lambda matmul: replace(matmul, deferred=deferred))

    placements = shrink_parameters(model, job, selection)
    _bind(model, job, meshes, selection)
    if selection.fp8:
        apply_fp8(model, selection.fp8, config, meshes, placements)

    # Compile innermost, so that no graph has to hold a wrapper, a hook or a collective.
    wrappers = tensor_wrappers(model, selection.tensor, meshes["tensor"])
    if config.train.compile:
        recomputed = [] if plan.kind == "selective" else selection.recomputed
        compile_regions(model, [*selection.units, *selection.hooks, *recomputed, *wrappers], job)
    for name, wrapper in wrappers.items():
        wrap(model.get_submodule(name), wrapper)
    # Recompute inside FSDP: the backward pass's all-gather then serves the second forward too.
    _apply_recompute_plan(model, plan, selection.recomputed, last, meshes.device)
    units = Units(model, job, meshes, selection)

    def allocate() -> Stage:
        shards = materialise(model, job, meshes, placements)
        resident = resident_weights(model, job, units)
        return Stage(index, model, units, resident, shards, deferred, meshes.device)

    return allocate


def _bind(model: Decoder, job: Job, meshes: Meshes, selection: Selection) -> None:
    bind_modules(model, job, meshes, selection)
    if job.stages.overlaps:
        for name in selection.parallel_experts:
            pause_after_backward(model.get_submodule(name.rpartition(".")[0]))
    if (head := model.standard_head()) is not None:
        # Under GPipe, it would otherwise hold a weight gradient for every micro-batch.
        head.grads_in_forward = job.stages.schedule != "gpipe"
    # Other stages and reentrant checkpointing wait for a backward pass that autograd would prune.
    model.always_backward = job.layout.pipeline > 1 or job.config.recompute_plan.use_reentrant


def _apply_recompute_plan(
    model: Decoder,
    plan: RecomputePlanConfig,
    names: list[str],
    last: LastSummands,
    device: torch.device,
) -> None:
    modules = [model.get_submodule(name) for name in names]
    if plan.kind == "selective":
        wrap(model, drop_cheap_results)
    elif plan.kind == "offload":
        offload(model, modules, device)
    elif plan.group_size > 1:
        recompute_in_groups(model, modules, plan.group_size, last, use_reentrant=plan.use_reentrant)
    else:
        for module in modules:
            recompute(module, last, use_reentrant=plan.use_reentrant)


def _initialise(stage: Stage, job: Job, given: Collection[str]) -> None:
    config, seed = job.config.model, job.config.seed
    shards = {shard.name: shard for shard in stage.shards}
    buffers = dict(stage.module.named_buffers())
    initialise_buffers(stage.module)
    initialise_shards(stage.shards, job, given)
    for name, unsharded in custom_tensors(config, stage.module.span, seed):
        if name in shards:
            shards[name].weight.copy_(shards[name].slice_of(unsharded))
        elif name in buffers:
            buffers[name].copy_(unsharded)
