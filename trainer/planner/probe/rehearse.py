"""Traces the real model's step as one rank of the full world, with no other ranks and no memory."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from meshmoe.models.config import KernelsConfig, MoEConfig
from meshmoe.models.kernels.rehearsal import evenly, imitating
from meshmoe.models.moe import top_k
from meshmoe.models.moe.dispatcher import Dispatcher
from meshmoe.models.moe.layer import Experts
from meshmoe.trainer import compat
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.build import build_stepper
from meshmoe.trainer.metrics.tracing import Trace
from meshmoe.trainer.parallel.apply import planned_model
from meshmoe.trainer.parallel.expert.allgather import AllGather
from meshmoe.trainer.parallel.expert.alltoall import AllToAll
from meshmoe.trainer.parallel.expert.expert_tensor import ExpertTensorParallel
from meshmoe.trainer.parallel.expert.routing import pairs_by_rank
from meshmoe.trainer.parallel.mesh import Axis, Meshes
from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.planner.probe.replay import Replay

_SAMPLED_TOKENS = 1 << 15
_MICRO_BATCHES = 3  # the first, the last, and one like all the others


class Rehearsed(NamedTuple):
    peak: int
    sent: Counter[str]  # in a step, by kind of collective
    operations: int


class _EvenAllToAll(AllToAll):
    def __init__(self, axis: Axis, chunks: int, reached: float) -> None:
        super().__init__(axis, chunks)
        self._reached = reached

    def _read(self, table: Tensor, expert_ids: Tensor) -> list[list[list[int]]]:
        ranks, counts = self.axis.size, []
        for ids in expert_ids.tensor_split(self.chunks):
            rows = evenly(round(len(ids) * self._reached), ranks)
            counts.append([rows, evenly(ids.numel(), ranks)] * 2)
        return counts


class _EvenAllGather(AllGather):
    def _read(self, table: Tensor, expert_ids: Tensor) -> list[list[int]]:
        ranks = self.axis.size
        return [evenly(expert_ids.numel(), ranks)] * ranks + [[len(expert_ids)] * ranks]


def _ranks_reached(moe: MoEConfig, ranks: int) -> float:
    """By a token, on average, when the router's own rule chooses among scores that favour none."""
    if moe.router.force_balance:
        ids = top_k.round_robin(torch.arange(moe.num_experts), moe)
    else:
        random = torch.Generator().manual_seed(0)
        ids = top_k.top_experts(torch.rand(_SAMPLED_TOKENS, moe.num_experts, generator=random), moe)
    return float(pairs_by_rank(ids, moe.num_experts // ranks, ranks).count_nonzero() / len(ids))


def _even(dispatcher: Dispatcher, reached: float) -> Dispatcher:
    if isinstance(dispatcher, ExpertTensorParallel):
        return replace(dispatcher, inner=_even(dispatcher.inner, reached))
    if isinstance(dispatcher, AllToAll):
        return _EvenAllToAll(dispatcher.axis, dispatcher.chunks, reached)
    return _EvenAllGather(dispatcher.axis) if isinstance(dispatcher, AllGather) else dispatcher


def traceable(job: Job) -> Job:
    """Other backends, a compiler and a capacity all need values. Balanced routing drops none."""
    config, plan = job.config, job.config.ep_plan
    dispatcher = "alltoall" if plan.dispatcher == "megablocks" else plan.dispatcher
    config = replace(
        config,
        model=replace(config.model, moe=replace(config.model.moe, capacity_factor=None)),
        ep_plan=replace(plan, dispatcher=dispatcher, backend="fused"),
        kernels=KernelsConfig(),  # with no trial, `auto` is torch's own
        train=replace(config.train, compile=False),
    )
    return replace(job, config=config)


def rehearse(job: Job, place: int) -> Rehearsed:
    """The first rank at this place on the pipeline axis."""
    job, moe, trace = traceable(job), job.config.model.moe, Trace()
    reached = _ranks_reached(moe, job.layout.expert) if moe.num_experts else 0
    with compat.fake_world(place * job.layout.stage, job.layout.world_size):
        meshes = Meshes(job.layout, torch.device("cpu"), None, job.balance_ranks)
        allocate = planned_model(job, meshes)
        with imitating(job.device_type), compat.fake_tensors(), trace.watching():
            model = allocate(partial(Replay, trace))
            for stage in model.stages:
                for module in stage.module.modules():
                    if isinstance(module, Experts):
                        module.dispatcher = _even(module.dispatcher, reached)
            _step(job, model, trace)
    return Rehearsed(trace.peak, +trace.sent, trace.operations)


def _step(job: Job, model: ShardedModel, trace: Trace) -> None:
    stepper = build_stepper(job, model)
    trace.peak = trace.held
    tokens = torch.zeros(job.micro_batch_size, job.config.train.seq_length, dtype=torch.int64)
    batch = Batch(tokens, tokens, tokens.bool(), tokens[:, 0])
    count = min(job.micro_batches, _MICRO_BATCHES)
    sent: list[Counter[str]] = []  # as each forward pass begins
    model.stages[0].module.register_forward_pre_hook(
        lambda *_: sent.append(trace.sent.copy()), prepend=True
    )
    stepper.update(stepper.backward([batch] * count), lr=0.0)
    if model.pipeline is None and job.micro_batches > count:
        for kind, size in (sent[2] - sent[1]).items():
            trace.sent[kind] += (job.micro_batches - count) * size
