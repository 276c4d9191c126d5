"""Chooses an MoE layer's dispatcher and backend, and how its router pools counts."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.models.moe.aux_loss import CountPool, per_micro_batch
from meshmoe.models.moe.backends import BACKENDS, Backend, fused
from meshmoe.models.moe.dispatcher import Dispatcher, LocalDispatcher
from meshmoe.models.recomputation import once
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.parallel.expert.allgather import AllGather
from meshmoe.trainer.parallel.expert.alltoall import AllToAll
from meshmoe.trainer.parallel.expert.expert_tensor import ExpertTensorParallel
from meshmoe.trainer.parallel.expert.hierarchical import Hierarchical
from meshmoe.trainer.parallel.expert.megablocks import MegaBlocksDispatcher, megablocks_backend
from meshmoe.trainer.parallel.expert.replicas import RedundantExperts
from meshmoe.trainer.parallel.mesh import Meshes


def experts_runner(
    config: RunConfig, meshes: Meshes, expert_parallel: bool, num_local_experts: int
) -> tuple[Dispatcher, Backend]:
    """Return the dispatcher and the backend of one module of experts."""
    crosses_ranks = expert_parallel and meshes["expert"].size > 1
    dispatcher = build_dispatcher(config, meshes if crosses_ranks else None)
    if expert_parallel and meshes["expert_tensor"].size > 1:
        dispatcher = ExpertTensorParallel(meshes["expert_tensor"], dispatcher)
    plan = config.ep_plan
    # `auto` is left if no trial has resolved it. MegaBlocks' dispatcher ignores the backend.
    if plan.backend == "auto" or plan.dispatcher == "megablocks":
        return dispatcher, fused
    if plan.backend == "megablocks":
        return dispatcher, megablocks_backend(config.model, num_local_experts)
    return dispatcher, BACKENDS[plan.backend]


def build_dispatcher(config: RunConfig, meshes: Meshes | None) -> Dispatcher:
    """Build the dispatcher that `ep_plan` names. With no `meshes`, all experts are local."""
    plan = config.ep_plan
    if plan.dispatcher == "megablocks":
        return MegaBlocksDispatcher(config.model, None if meshes is None else meshes["expert"])
    if meshes is None:
        return LocalDispatcher()
    axis, across, within = (meshes[name] for name in ("expert", "expert_across", "expert_within"))
    kernel, overlaps = config.kernels.permute, plan.overlap_microbatches
    dispatcher: Dispatcher
    if plan.dispatcher == "allgather":
        dispatcher = AllGather(axis, overlaps)
    elif plan.dispatcher == "hierarchical" and across.size > 1 and within.size > 1:
        dispatcher = Hierarchical(axis, across, within, kernel, overlaps)
    else:
        chunks = plan.num_chunks if plan.dispatcher == "mc2" else 1
        dispatcher = AllToAll(axis, chunks, kernel, overlaps)
    if plan.spare_slots:
        return RedundantExperts(axis, dispatcher, plan.spare_slots)
    return dispatcher


def count_pool(job: Job, meshes: Meshes) -> CountPool | None:
    """Return a function that all-reduces tokens per expert for the load-balancing loss.

    Return None if the group has one rank.
    """
    axis = meshes["balance"]
    if axis.size == 1:
        return None
    per_sequence = job.config.model.moe.lbl_process_group == "sequence"

    def all_reduce(counts: Tensor) -> Tensor:
        total = counts.clone() if per_sequence else per_micro_batch(counts)
        dist.all_reduce(total, group=axis.group)
        return total

    @torch.compiler.disable
    def pool(counts: Tensor) -> Tensor:
        return once(partial(all_reduce, counts))

    return pool
