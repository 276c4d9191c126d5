"""Traces a full training step as one rank of the real world size, with no peers and no memory.

This is `meshmoe plan +rehearse=true`. The real model is built with the real plans, over a fake
process group and fake tensors. Such tensors have no values to route by, so the dispatchers are
given the token counts of balanced routing.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshmoe.models.attention.mixer import Documents
from meshmoe.models.config import KernelsConfig, MoEConfig
from meshmoe.models.config.vision import CHANNELS
from meshmoe.models.kernels.fp8.matmul import Fp8Matmul
from meshmoe.models.kernels.rehearsal import evenly, imitating
from meshmoe.models.moe import top_k
from meshmoe.models.moe.dispatcher import Dispatcher
from meshmoe.models.moe.layer import Experts
from meshmoe.models.vision.images import Grid
from meshmoe.trainer import compat
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.images import ImageRef
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.build import build_stepper
from meshmoe.trainer.engine.step import StepImages, Stepper
from meshmoe.trainer.parallel.apply import planned_model
from meshmoe.trainer.parallel.expert.allgather import AllGather
from meshmoe.trainer.parallel.expert.alltoall import AllToAll
from meshmoe.trainer.parallel.expert.expert_tensor import ExpertTensorParallel
from meshmoe.trainer.parallel.expert.routing import pairs_by_rank
from meshmoe.trainer.parallel.mesh import Axis, Meshes
from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.planner.probe.replay import Replay
from meshmoe.trainer.planner.probe.tracer import Tracer

_SAMPLED_TOKENS = 1 << 15
_MICRO_BATCHES = 3  # the first, the last, and one that stands for all the others


class Rehearsal(NamedTuple):
    peak: int
    sent: Counter[str]  # bytes in a step, by kind of collective


def fake_documents(job: Job, document_length: int | None) -> Documents | None:
    """Return a micro-batch's documents, all of one length. Call it before tensors become fake."""
    if document_length is None:
        return None
    starts = torch.arange(job.config.train.seq_length) % document_length == 0
    return Documents(starts.repeat(job.micro_batch_size, 1))


def fake_batch(job: Job, documents: Documents | None) -> Batch:
    tokens = torch.zeros(job.micro_batch_size, job.config.train.seq_length, dtype=torch.int64)
    return Batch(tokens, tokens, tokens.bool(), tokens[:, 0], documents)


class _BalancedAllToAll(AllToAll):
    def __init__(self, axis: Axis, chunks: int, ranks_per_token: float) -> None:
        super().__init__(axis, chunks)
        self._ranks_per_token = ranks_per_token

    def _read(self, table: Tensor, expert_ids: Tensor) -> list[list[list[int]]]:
        ranks, counts = self.axis.size, []
        for ids in expert_ids.tensor_split(self.chunks):
            rows = evenly(round(len(ids) * self._ranks_per_token), ranks)
            pairs = evenly(ids.numel(), ranks)
            counts.append([rows, pairs, rows, pairs])  # sent, and received
        return counts


class _BalancedAllGather(AllGather):
    def _read(self, table: Tensor, expert_ids: Tensor) -> list[list[int]]:
        ranks = self.axis.size
        return [evenly(expert_ids.numel(), ranks)] * ranks + [[len(expert_ids)] * ranks]


def sampled_ranks_per_token(moe: MoEConfig, ranks: int) -> float:
    """Return how many expert ranks a token visits on average, if the router favours no expert."""
    if moe.router.force_balance:
        ids = top_k.round_robin(torch.arange(moe.num_experts), moe)
    else:
        random = torch.Generator().manual_seed(0)
        scores = torch.rand(_SAMPLED_TOKENS, moe.num_experts, generator=random)
        ids = top_k.top_experts(scores, moe)
    return float(pairs_by_rank(ids, moe.num_experts // ranks, ranks).count_nonzero() / len(ids))


def with_balanced_counts(dispatcher: Dispatcher, ranks_per_token: float) -> Dispatcher:
    """Return the same dispatcher, which assumes balanced counts where it would read real ones."""
    if isinstance(dispatcher, ExpertTensorParallel):
        return replace(dispatcher, inner=with_balanced_counts(dispatcher.inner, ranks_per_token))
    if isinstance(dispatcher, AllToAll):
        return _BalancedAllToAll(dispatcher.axis, dispatcher.chunks, ranks_per_token)
    if isinstance(dispatcher, AllGather):
        return _BalancedAllGather(dispatcher.axis)
    return dispatcher


def _traceable(job: Job) -> Job:
    """Turn off what needs a tensor's values: other backends, the compiler and a capacity."""
    config, plan = job.config, job.config.ep_plan
    dispatcher = "alltoall" if plan.dispatcher == "megablocks" else plan.dispatcher
    config = replace(
        config,
        model=replace(config.model, moe=replace(config.model.moe, capacity_factor=None)),
        ep_plan=replace(plan, dispatcher=dispatcher, backend="fused"),
        kernels=KernelsConfig(),  # with no trial, `auto` is torch's kernel
        train=replace(config.train, compile=False),
    )
    return replace(job, config=config)


class _BlankImage(NamedTuple):
    """An image of the corpus that need not be decoded."""

    row: int
    start: int
    grid: Grid
    patch_size: int

    def patches(self) -> np.ndarray:
        shape = math.prod(self.grid), CHANNELS, self.patch_size, self.patch_size
        return np.zeros(shape, np.uint8)


def rehearse(
    job: Job, rank: int, document_length: int | None, images: Sequence[ImageRef] = ()
) -> Rehearsal:
    """Trace a step of one global rank. `images` are those of a global batch."""
    job, tracer = _traceable(job), Tracer()
    documents = fake_documents(job, document_length)
    with compat.fake_world(rank, job.world_size):
        meshes = Meshes(job.layout, torch.device("cpu"), None, job.balance_ranks)
        planned = [_planned(job, meshes, tracer)]
        if job.teacher is not None:
            teacher = _traceable(job.teacher_job())
            planned.append(_planned(teacher, Meshes(teacher.layout, meshes.device, None), tracer))
        with imitating(job.device_type), compat.fake_tensors(), tracer.watching():
            stepper = build_stepper(job, *(allocate() for allocate in planned))
            for rule in stepper.optimizer.rules:  # a fused update allocates nothing
                rule.kernel = lambda update, chunk: None
            size = job.config.model.vision.patch_size
            blank: list[Any] = [_BlankImage(one.row, one.start, one.grid, size) for one in images]
            loaded = stepper.load_images(blank, torch.clone)
            _run_step(job, stepper, fake_batch(job, documents), loaded, tracer)
    on_host = 0 if job.device_type == "cpu" else round(stepper.optimizer.offloaded_bytes)
    return Rehearsal(tracer.peak - on_host, +tracer.sent)


def _planned(job: Job, meshes: Meshes, tracer: Tracer) -> Callable[[], ShardedModel]:
    """Apply the plans. Return a function that allocates the model, with balanced dispatchers."""
    allocate, moe = planned_model(job, meshes), job.config.model.moe
    ranks_per_token = sampled_ranks_per_token(moe, job.layout.expert) if moe.num_experts else 0

    def allocate_balanced() -> ShardedModel:
        model = allocate(partial(Replay, tracer))
        for module in (one for stage in model.stages for one in stage.module.modules()):
            if isinstance(module, Experts):
                module.dispatcher = with_balanced_counts(module.dispatcher, ranks_per_token)
                if isinstance(module.matmul, Fp8Matmul):
                    module.dispatcher.send_in_fp8(module.matmul.cast)
        return model

    return allocate_balanced


def _run_step(job: Job, stepper: Stepper, batch: Batch, images: StepImages, tracer: Tracer) -> None:
    """Run a step of a few micro-batches, and add what the others would have sent."""
    model = stepper.model
    tracer.peak = tracer.held
    count = min(job.micro_batches, _MICRO_BATCHES)
    sent: list[Counter[str]] = []  # as each forward pass begins
    for stage in model.stages[:1]:  # a rank of the vision encoder alone has none
        stage.module.register_forward_pre_hook(
            lambda *_: sent.append(tracer.sent.copy()), prepend=True
        )
    stepper.update(stepper.backward([batch] * count, images=images), lr=0.0)
    if model.pipeline is None and job.micro_batches > count:
        for first in range(0, len(sent), count):  # DPO's reference makes the same passes before
            for kind, size in (sent[first + 2] - sent[first + 1]).items():
                tracer.sent[kind] += (job.micro_batches - count) * size
