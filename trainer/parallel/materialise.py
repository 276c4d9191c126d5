"""The steps that take a meta module to this rank's shard, for the decoder and the encoder alike."""

from collections.abc import Collection, Iterable
from functools import partial

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from meshmoe.models.build import use_kernels
from meshmoe.models.layers.module import call
from meshmoe.models.layers.parameters import initialise_shard, parameter_specs
from meshmoe.models.runtime import Runtime, bind
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.parallel.compile import has_static_attention
from meshmoe.trainer.parallel.context.attention import (
    attention_core,
    image_attention,
    ulysses_group,
)
from meshmoe.trainer.parallel.expert.apply import count_pool, experts_runner
from meshmoe.trainer.parallel.fsdp.resident import ResidentWeights, is_master, working_dtype
from meshmoe.trainer.parallel.fsdp.units import Units
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.placement import ParameterShard, Placement, local, place_all
from meshmoe.trainer.parallel.plans import Selection
from meshmoe.trainer.parallel.recompute.selective import run_and_record
from meshmoe.trainer.parallel.tensor.apply import tensor_group


def shrink_parameters(model: nn.Module, job: Job, selection: Selection) -> dict[str, Placement]:
    """Give the parameters the shapes that the expert and tensor axes leave, and place them."""
    placements = place_all(model, job, selection)
    for name, placement in placements.items():
        module, _, attribute = name.rpartition(".")
        full = model.get_parameter(name)
        parameter = nn.Parameter(full.new_empty(placement.module_shape), full.requires_grad)
        model.get_submodule(module).register_parameter(attribute, parameter)
    return placements


def bind_modules(model: nn.Module, job: Job, meshes: Meshes, selection: Selection) -> None:
    """Hand every module what it needs from the layout."""
    config = job.config
    tensor, core = tensor_group(meshes["tensor"]), attention_core(meshes)
    pool = count_pool(job, meshes)
    if config.train.compile and not has_static_attention(job):
        core = torch.compiler.disable(core)
    selective = selection.recomputed if config.recompute_plan.kind == "selective" else []

    def runtime_for(name: str) -> Runtime:
        expert_parallel = name in selection.parallel_experts
        return Runtime(
            tensor=tensor,
            tensor_sharded=selection.tensor.is_sharded(name),
            attention_core=core,
            image_attention=image_attention,
            ulysses=ulysses_group(meshes["ulysses"]),
            pool_counts=pool,
            make_experts_runner=partial(experts_runner, config, meshes, expert_parallel),
            run_cheap=run_and_record if is_within(name, selective) else call,
        )

    bind(model, runtime_for)
    use_kernels(model, config.kernels)


def materialise(
    model: nn.Module, job: Job, meshes: Meshes, placements: dict[str, Placement]
) -> list[ParameterShard]:
    """Give the module memory, with its padding zeroed, and describe each parameter's shard."""
    specs, shards = parameter_specs(model), []
    model.to_empty(device="cpu" if job.config.fsdp_plan.cpu_offload else meshes.device)
    for tensor in (*model.parameters(), *model.buffers()):
        if not isinstance(tensor, DTensor):  # FSDP brings only its own parameters to the device
            tensor.data = torch.zeros_like(tensor, device=meshes.device)
    for name, parameter in model.named_parameters():
        placement = placements[name]
        offsets, rows = placement.local_region(meshes.rank)
        replica, replicas = placement.replica(meshes.rank)
        local(parameter)[rows:].zero_()
        shards.append(
            ParameterShard(
                name, specs[name], parameter, placement, offsets, rows, replica, replicas
            )
        )
    return shards


def resident_weights(model: nn.Module, job: Job, units: Units) -> ResidentWeights:
    """Make the working copies of the masters that lie outside FSDP."""
    masters = [name for name in units.resident if is_master(model.get_parameter(name))]
    dtypes = {name: working_dtype(model, name, job) for name in masters}
    return ResidentWeights(model, dtypes, reuse=job.config.optimizer.reuse_fp32_param)


def initialise_shards(shards: Iterable[ParameterShard], job: Job, given: Collection[str]) -> None:
    """Draw the initial values of all shards but the `given` ones."""
    for shard in shards:
        if shard.name not in given:
            initialise_shard(
                shard.weight,
                shard.name,
                shard.spec,
                shape=shard.shape,
                offsets=shard.offsets,
                seed=job.config.seed,
                std=job.config.model.init_std,
            )
