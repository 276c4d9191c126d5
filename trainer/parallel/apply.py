"""Applies the plans to a model, in order."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from models.decoder import Decoder
from models.moe.experts import Experts
from models.parameters import fill_slice
from trainer.config.job import Job
from trainer.parallel.expert import connect_experts, pool_over, spread_experts
from trainer.parallel.fsdp import DTYPES, Units
from trainer.parallel.mesh import Meshes
from trainer.parallel.plans import Selection, select_modules
from trainer.parallel.recompute import recompute
from trainer.parallel.shards import ParameterShard, locate_shards


@dataclass(frozen=True)
class ShardedModel:
    """This rank's share of the model."""

    module: Decoder
    meshes: Meshes
    selection: Selection
    units: Units
    shards: list[ParameterShard]
    dtype: torch.dtype  # of the computation
    reduce_dtype: torch.dtype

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
    # Recompute inside FSDP: the backward pass's own gather then serves the second forward too.
    for name in selection.recomputed:
        recompute(model.get_submodule(name), use_reentrant=config.recompute_plan.use_reentrant)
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
    return ShardedModel(model, meshes, selection, units, shards, *dtypes)
