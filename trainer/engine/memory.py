"""Counts the memory that a rank has, and the part of it that the model's state takes.

Model state is what stays on the device through a step: weights, gradients and optimizer state. It
is counted exactly, from the meta model and its placements. Activations are the planner's subject.
"""

import contextlib
import math
from collections import Counter
from pathlib import Path

import psutil
import torch
from torch import nn

from meshmoe.models.decoder import Decoder
from meshmoe.models.layers.parameters import parameter_specs
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.train import OFFLOAD_BUFFERS
from meshmoe.trainer.optim.offload import buffer_bytes, choose_offloaded
from meshmoe.trainer.optim.optimizer import state_bytes
from meshmoe.trainer.parallel.blueprint import Blueprint
from meshmoe.trainer.parallel.fsdp.resident import is_master, working_dtype
from meshmoe.trainer.parallel.fsdp.units import DTYPES, is_resident, reuses_gathered_weights
from meshmoe.trainer.parallel.placement import place_all
from meshmoe.trainer.parallel.plans import Selection, select_modules
from meshmoe.trainer.parallel.vision.apply import meta_encoder

_GATHERED = "gathered weights and their gradients"
# As fractions of a rank's memory: what gathered weights may add, and what all state may then take.
_MAX_GATHERED_FRACTION, _MAX_STATE_FRACTION = 0.15, 0.5
# The fraction that a vision encoder's saved activations may take, by `vision_plan`.
_SAVED_PATCHES_FRACTION = {"hetero_parallel": 0.1, "dist_train": 0.5}


def model_state_bytes(job: Job) -> dict[str, int]:
    """Return the bytes of model state on the fullest rank's device, by kind."""
    blueprint = Blueprint.of(job)
    selection = select_modules(blueprint.unsharded, job.config)
    by_pipeline_rank: list[Counter[str]] = [Counter() for _ in range(job.layout.pipeline)]
    for stage, span in enumerate(job.stages.spans):
        model = blueprint.stage(span)
        by_pipeline_rank[job.stages.rank_of(stage)] += _stage_state_bytes(model, job, selection)
    fullest = max(by_pipeline_rank, key=Counter.total)
    if job.config.model.vision:
        encoder = encoder_state_bytes(job, blueprint)
        is_apart = job.config.vision_plan.own_ranks
        fullest = max(fullest, encoder, key=Counter.total) if is_apart else fullest + encoder
    state = dict(fullest)
    if job.teacher is not None:
        state["the teacher"] = sum(model_state_bytes(job.teacher_job()).values())
    return state


def encoder_state_bytes(job: Job, blueprint: Blueprint) -> Counter[str]:
    """Return the bytes of the vision encoder's state on one of its ranks, by kind."""
    root, selection = meta_encoder(blueprint, job)
    state = _stage_state_bytes(root, job.vision_job(), selection)
    state["the gathered vision encoder"] = state.pop(_GATHERED, 0)
    return +state


def saved_patches_within(job: Job, backward_layers: int, memory: int) -> int:
    """Return how many patches' activations a data rank may save, given a rank's memory."""
    budget = _SAVED_PATCHES_FRACTION[job.config.vision_plan.kind] * memory
    values = job.config.model.vision.saved_values_in(backward_layers)
    patch_bytes = values * DTYPES[job.precision].itemsize
    return int(budget / patch_bytes) * job.vision_layout.ulysses


def _stage_state_bytes(model: nn.Module, job: Job, selection: Selection) -> Counter[str]:
    config, specs = job.config, parameter_specs(model)
    offloads = config.fsdp_plan.cpu_offload and job.device_type != "cpu"
    state: Counter[str] = Counter()
    optimizer_state: dict[str, float] = {}
    for name, placement in place_all(model, job, selection).items():
        local_elements = placement.max_local_elements
        weight, resident = model.get_parameter(name), is_resident(name, job, selection)
        trained = weight.requires_grad
        if resident or not offloads:
            master_bytes = weight.itemsize * local_elements
            is_halved = not resident and weight.itemsize == 4 and reuses_gathered_weights(job)
            state["weights"] += master_bytes // 2 if is_halved else master_bytes
            if trained:
                state["gradients"] += master_bytes
            # The last stage's copy of a tied embedding is updated by the first stage.
            is_tied_copy = (
                name == "embed.weight" and isinstance(model, Decoder) and not model.span.first
            )
            if trained and not is_tied_copy:
                sizes = placement.shape, local_elements
                optimizer_state[name] = state_bytes(specs[name], *sizes, config.optimizer)
                if config.objective.kind == "dpo":
                    state["DPO's reference"] += master_bytes
        if resident and is_master(weight):
            dtype = working_dtype(model, name, job)
            is_reused = config.optimizer.reuse_fp32_param and dtype == torch.bfloat16
            if dtype != weight.dtype and not is_reused:
                state[f"{8 * dtype.itemsize}-bit weights"] += dtype.itemsize * local_elements
        elif not resident and config.parallel.keep_weights_gathered is True:
            gathered_elements = math.prod(placement.module_shape)
            gathered = DTYPES[job.param_dtype] if weight.is_floating_point() else weight.dtype
            state[_GATHERED] += gathered_elements * gathered.itemsize
            if trained:
                reduce_dtype = DTYPES[config.fsdp_plan.reduce_dtype]
                state[_GATHERED] += gathered_elements * reduce_dtype.itemsize
    if optimizer_state:
        state["optimizer state"] = _on_device(optimizer_state, job)
    return state


def _on_device(optimizer_state: dict[str, float], job: Job) -> int:
    """Return the bytes that `optimizer.cpu_offload` leaves of the states, with its buffers."""
    offloaded = choose_offloaded(optimizer_state, job.config.optimizer.cpu_offload)
    sizes = [optimizer_state[name] for name in offloaded]
    buffers = OFFLOAD_BUFFERS * buffer_bytes(max(sizes)) if sizes else 0
    moved = 0 if job.device_type == "cpu" else sum(sizes)
    return int(sum(optimizer_state.values()) - moved + buffers)


def can_keep_weights_gathered(job: Job, memory: int) -> bool:
    """Return whether `job`, which keeps its weights gathered, leaves enough for activations."""
    state = model_state_bytes(job)
    gathered = state.get(_GATHERED, 0)
    return (
        0 < gathered <= _MAX_GATHERED_FRACTION * memory
        and sum(state.values()) <= _MAX_STATE_FRACTION * memory
    )


def rank_memory(device_type: str, local_ranks: int) -> int:
    """Return the bytes of one GPU, or one CPU rank's part of the host.

    This is the total and not what is free, so that the same command makes the same choices.
    """
    if device_type == "cpu":
        return host_memory() // local_ranks
    return torch.get_device_module(device_type).get_device_properties(0).total_memory


def host_memory() -> int:
    """Return the bytes of the host's memory, or a container's limit if that is lower."""
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def free_host_memory() -> int:
    """Return the bytes that can still be allocated without swapping or passing a cgroup's limit."""
    free, root = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError):
        innermost = root / Path("/proc/self/cgroup").read_text().strip().rpartition("::/")[2]
        for group in (innermost, *innermost.parents):
            with contextlib.suppress(OSError, ValueError, KeyError):  # no limit at this level
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                limit = int((group / "memory.max").read_text())
                free = min(free, limit - int(used["anon"]) - int(used["shmem"]))
    return free
