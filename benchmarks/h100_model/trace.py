"""Traces real steps as rank 0, on a pretended GPU whose tensors have shapes and no values.

Steps of one and two layers and of one and two micro-batches give each part by subtraction.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks.h100_model import costs, inductor
from benchmarks.h100_model.timeline import Timeline
from benchmarks.h100_model.triton_costs import TritonCosts
from meshmoe.models.kernels.compiled import compiled
from meshmoe.models.moe.layer import Experts
from meshmoe.trainer import compat
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.build import build_stepper
from meshmoe.trainer.parallel.apply import planned_model
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.pipeline.runtime import Pipeline
from meshmoe.trainer.planner.probe.balanced import balanced_reads, sampled_visits
from tests.pretend import launches, syncs, tensors

HOST_SYNC = "host sync"
OVERLAPPED = "less what runs under computation"
_DISPATCHERS = "trainer/parallel/expert"  # the folder whose collectives may be exposed


class Cost(NamedTuple):
    launches: float = 0
    seconds: float = 0
    bytes: float = 0
    flops: float = 0


Table = dict[tuple[str, str], np.ndarray]  # a `Cost` for each kind and kernel


class Parts(NamedTuple):
    """A step's costs, split by how often each part repeats."""

    layer: Table  # for each micro-batch
    ends: Table  # the embedding, the head and the loss, for each micro-batch
    layer_per_step: Table
    ends_per_step: Table


def _minus(left: Table, right: Table) -> Table:
    rest = {key: left.get(key, 0) - right.get(key, 0) for key in left | right}
    return {key: np.array(cost) for key, cost in rest.items() if np.abs(cost).max() > 1e-12}


@contextlib.contextmanager
def _recording(job: Job) -> Iterator[Table]:
    """Yield a table that collects the cost of every operator, Triton launch and host sync."""
    table: Table = defaultdict(lambda: np.zeros(len(Cost._fields)))
    config = job.config
    chunks = config.ep_plan.num_chunks if config.ep_plan.dispatcher == "mc2" else 1
    pairs = job.micro_batch_size * config.train.seq_length * config.model.moe.top_k
    triton_costs, timeline = TritonCosts(pairs // chunks), Timeline()

    def add(name: str, launch: costs.Launch, *, blocking: bool = False) -> None:
        if launch.kind == costs.DISPATCH:
            timeline.collective(launch.seconds, blocking=blocking)
        elif launch.kind != costs.HIDDEN:
            timeline.kernel(launch.seconds)
        table[launch.kind, name] += Cost(1, launch.seconds, launch.bytes, launch.flops)

    def on_operator(op: Any, args: Any, kwargs: Any, result: Any) -> None:
        folder, _, where = syncs.meshmoe_stack()[0].rpartition("/")
        call = op, args, kwargs, result, job.layout.world_size
        # A handover between overlapped passes may gather FSDP's weights.
        in_dispatcher = folder == _DISPATCHERS and not where.startswith("overlap.py")
        for launch in costs.operator_launches(*call, in_dispatcher=in_dispatcher):
            named = dict(zip((one.name for one in op._schema.arguments), args, strict=False))
            blocking = not (named | kwargs).get("async_op", True)
            add(f"{op.overloadpacket.__name__} in {where}", launch, blocking=blocking)

    def on_triton(kernel: Any, grid: Any, arguments: Any) -> None:
        add(f"triton {kernel.__name__}", triton_costs.launch(kernel, arguments))

    def on_sync(what: str, where: str) -> None:
        table[HOST_SYNC, f"{what} in {where}"] += Cost(launches=1)

    watched = (tensors, on_operator), (launches, on_triton), (syncs, on_sync)
    for module, observer in watched:
        module.observers.append(observer)
    try:
        compiled.cache_clear()
        charged = mock.patch("torch.compile", lambda function, **_: inductor.charged(function, add))
        with charged, timeline.watching_waits():
            yield table
        table[costs.DISPATCH, OVERLAPPED] -= Cost(seconds=timeline.hidden)
    finally:
        for module, observer in watched:
            module.observers.remove(observer)


def _read_even_counts(dispatcher: Any, job: Job) -> None:
    """The real dispatcher still reads its counts, and then gets those of balanced routing."""

    def read_even(read: Any, even: Any, *args: Any) -> Any:
        read(*args)
        return even(*args)

    moe = job.config.model.moe
    for one, even in balanced_reads(dispatcher, sampled_visits(moe, job.layout)):
        vars(one)["_read"] = partial(read_even, one._read, even)


def _steps(job: Job, layers: int) -> tuple[Table, Table]:
    """Return the costs of a micro-batch and of the rest of a step, with so many layers."""
    model_config = replace(job.config.model, num_layers=layers)
    job, gpu = replace(job, config=replace(job.config, model=model_config)), torch.device("cuda", 0)
    with compat.fake_world(0, job.layout.world_size):
        model = planned_model(job, Meshes(job.layout, gpu, None, job.balance_ranks))(Pipeline)
        experts = [one for one in model.stages[0].module.modules() if isinstance(one, Experts)]
        for dispatcher in {id(one.dispatcher): one.dispatcher for one in experts}.values():
            _read_even_counts(dispatcher, job)
        stepper = build_stepper(job, model)
        shape = job.micro_batch_size, job.config.train.seq_length
        tokens = torch.zeros(shape, dtype=torch.int64, device=gpu)
        batch, tables = Batch(tokens, tokens, tokens.bool(), tokens[:, 0]), []
        for micro_batches in (1, 1, 2):  # the first step also sets things up
            with _recording(job) as table:
                stepper.update(stepper.backward([batch] * micro_batches), lr=0.0)
            tables.append(table)
    micro_batch = _minus(tables[2], tables[1])
    return micro_batch, _minus(tables[1], micro_batch)


def trace(job: Job) -> Parts:
    """Trace a job's steps, and return their costs by part."""
    (one, one_per_step), (two, two_per_step) = _steps(job, 1), _steps(job, 2)
    layer, layer_per_step = _minus(two, one), _minus(two_per_step, one_per_step)
    return Parts(layer, _minus(one, layer), layer_per_step, _minus(one_per_step, layer_per_step))
