"""Gives an MoE layer a dispatcher, a backend and a count pool."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.models.moe.backends import BACKENDS
from meshmoe.models.moe.balance import CountPool, per_micro_batch
from meshmoe.models.moe.experts import Dispatcher, Experts, stay_local
from meshmoe.models.recomputation import once
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.parallel.expert.allgather import AllGather
from meshmoe.trainer.parallel.expert.alltoall import AllToAll
from meshmoe.trainer.parallel.expert.expert_tensor import ByWidth
from meshmoe.trainer.parallel.expert.megablocks import megablocks_backend, megablocks_dispatcher
from meshmoe.trainer.parallel.mesh import Axis, Meshes


def connect_experts(experts: Experts, config: RunConfig, meshes: Meshes, *, spread: bool) -> None:
    """Their weights are already cut."""
    backend = config.ep_plan.backend
    if backend != "megablocks":  # an `auto` that no trial has resolved is `fused`
        experts.backend = BACKENDS["fused" if backend == "auto" else backend]
    elif config.ep_plan.dispatcher != "megablocks":  # which brings its own
        experts.backend = megablocks_backend(config.model, len(experts.w_in))
    travels = spread and meshes["expert"].size > 1
    experts.dispatcher = build_dispatcher(config, meshes["expert"] if travels else None)
    if spread and meshes["expert_tensor"].size > 1:
        experts.dispatcher = ByWidth(meshes["expert_tensor"], experts.dispatcher)


def build_dispatcher(config: RunConfig, axis: Axis | None) -> Dispatcher:
    plan = config.ep_plan
    if plan.dispatcher == "megablocks":
        return megablocks_dispatcher(config.model, axis)
    if axis is None:
        return stay_local
    if plan.dispatcher == "allgather":
        return AllGather(axis)
    chunks = plan.num_chunks if plan.dispatcher == "mc2" else 1
    return AllToAll(axis, chunks, config.kernels.permute)


def count_pool(job: Job, meshes: Meshes) -> CountPool | None:
    """Return what all-reduces the balance loss's counts, or None if the group has one rank."""
    axis, apart = meshes["balance"], job.config.model.moe.lbl_process_group == "sequence"

    def all_reduce(counts: Tensor) -> Tensor:
        total = counts.clone() if apart else per_micro_batch(counts)
        dist.all_reduce(total, group=axis.group)
        return total

    @torch.compiler.disable
    def pool(counts: Tensor) -> Tensor:
        return once(partial(all_reduce, counts))

    return pool if axis.size > 1 else None
