"""Applies the plans to a model, in order."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from models.basic import Linear
from models.decoder import Decoder
from models.moe.experts import Experts
from models.parameters import fill_slice
from trainer.config.job import Job
from trainer.config.recompute_plan import RecomputePlanConfig
from trainer.parallel.compile import compile_blocks
from trainer.parallel.expert import connect_experts, pool_over, spread_experts
from trainer.parallel.fsdp import DTYPES, Units
from trainer.parallel.mesh import Meshes
from trainer.parallel.offload import offload
from trainer.parallel.plans import Selection, select_modules
from trainer.parallel.recompute import recompute, recompute_in_groups
from trainer.parallel.resident import ResidentWeights, working_dtype
from trainer.parallel.selective import recompute_selectively
from trainer.parallel.shards import ParameterShard, locate_shards


@dataclass(frozen=True)
class ShardedModel:
    """This rank's share of the model."""

    module: Decoder
    meshes: Meshes
    selection: Selection
    units: Units
    resident: ResidentWeights
    shards: list[ParameterShard]
    dtype: torch.dtype  # of the computation
    reduce_dtype: torch.dtype
    compiled: bool

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """For forward passes with no backward pass. They are too few to be worth compiling."""
        eager = torch.compiler.set_stance if self.compiled else contextlib.nullcontext
        with torch.no_grad(), self.resident.in_use(), eager("force_eager"):
            yield
        self.units.free_all()

    def free_sharded_gradients(self) -> None:
        """FSDP adds to a gradient that is there."""
        resident = set(self.units.left_out)
        for shard in self.shards:
            if shard.name not in resident:
                shard.parameter.grad = None

    def reduce_ignored_gradients(self) -> None:
        """FSDP leaves the gradients of ignored parameters as each rank computed them."""
        grads = [shard.grad for shard in self.shards if not isinstance(shard.parameter, DTensor)]
        if not grads or self.meshes["data"].size == 1:
            return
        flat = torch.cat([grad.flatten() for grad in grads]).to(self.reduce_dtype)
        dist.all_reduce(flat, group=self.meshes["data"].group)
        for grad, total in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(total.view_as(grad))


def shard_model(job: Job, meshes: Meshes) -> ShardedModel:
    config = job.config
    # On meta, so that no rank ever holds the whole model.
    with torch.device("meta"):
        model = Decoder(config.model)
    selection = select_modules(model, config)
    if job.balance_ranks > 1:
        for router in model.routers().values():
            router.pool_counts = pool_over(meshes["balance"])

    # Experts first: FSDP then cuts only what this rank's place on the expert axis leaves it.
    for name, module in model.named_modules():
        if isinstance(module, Experts):
            spread = job.layout.expert > 1 and name in selection.spread_experts
            if spread:
                sharded = name in selection.sharded_experts
                spread_experts(module, meshes.expert if sharded else meshes.expert_of_whole)
            connect_experts(module, config, meshes["expert"] if spread else None)
    wrapped = selection.units + selection.hooks
    if config.recompute_plan.kind != "selective":
        wrapped += selection.recomputed
    for name in wrapped:
        if isinstance(module := model.get_submodule(name), Linear):
            module.alone = True
    # Compile innermost, so that no graph has to hold a wrapper or a hook.
    if config.train.compile:
        compile_blocks(model, wrapped)
    # Recompute inside FSDP: the backward pass's own gather then serves the second forward too.
    _apply_recompute_plan(model, config.recompute_plan, selection.recomputed, meshes.device)
    units = Units(model, job, meshes, selection)

    # Memory last, when each parameter has its final local shape.
    model.to_empty(device="cpu" if config.fsdp_plan.cpu_offload else meshes.device)
    for tensor in (*model.parameters(), *model.buffers()):
        if not isinstance(tensor, DTensor):  # FSDP brings only its own parameters to the device
            tensor.data = torch.zeros_like(tensor, device=meshes.device)
    shards = locate_shards(model, meshes, selection)
    for shard in shards:
        fill_slice(
            shard.weight,
            shard.name,
            shard.spec,
            shape=shard.parameter.shape,
            offsets=shard.offsets,
            seed=config.seed,
            std=config.model.init_std,
        )
    dtypes = DTYPES[job.precision], DTYPES[config.fsdp_plan.reduce_dtype]
    resident = ResidentWeights(model, {n: working_dtype(model, n, job) for n in units.left_out})
    return ShardedModel(
        model, meshes, selection, units, resident, shards, *dtypes, config.train.compile
    )


def _apply_recompute_plan(
    model: Decoder, plan: RecomputePlanConfig, names: list[str], device: torch.device
) -> None:
    modules = [model.get_submodule(name) for name in names]
    if plan.kind == "selective":
        recompute_selectively(model, modules)
    elif plan.kind == "offload":
        offload(model, modules, device)
    elif plan.group_size > 1:
        recompute_in_groups(model, modules, plan.group_size, use_reentrant=plan.use_reentrant)
    else:
        for module in modules:
            recompute(module, use_reentrant=plan.use_reentrant)
