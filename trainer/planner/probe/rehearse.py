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

from meshmoe.models.attention.mixer import Documents
from meshmoe.models.config import KernelsConfig
from meshmoe.models.config.vision import CHANNELS
from meshmoe.models.kernels.rehearsal import imitating
from meshmoe.models.moe.layer import Experts
from meshmoe.models.vision.images import Grid
from meshmoe.trainer import compat
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.images import ImageRef
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.build import build_stepper
from meshmoe.trainer.engine.step import StepImages, Stepper
from meshmoe.trainer.parallel.apply import planned_model
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.planner.probe.balanced import balanced_reads, sampled_visits
from meshmoe.trainer.planner.probe.replay import Replay
from meshmoe.trainer.planner.probe.tracer import Tracer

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
    visits = sampled_visits(moe, job.layout)

    def allocate_balanced() -> ShardedModel:
        model = allocate(partial(Replay, tracer))
        for module in (one for stage in model.stages for one in stage.module.modules()):
            if isinstance(module, Experts):
                for dispatcher, read in balanced_reads(module.dispatcher, visits):
                    vars(dispatcher)["_read"] = read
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
