"""Makes a run small enough for one process to hold beside the layout.

Layers, heads, experts and the layout stay as they are, so the plans match the same modules and the
same collectives run. Only widths and the batch give way.
"""

import math
from dataclasses import replace
from typing import Any

import psutil
import torch

from meshmoe.models.build import skeleton
from meshmoe.models.config import ModelConfig
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.display import human_bytes
from meshmoe.trainer.engine.memory import host_memory
from meshmoe.trainer.errors import UserError

_USABLE_SHARE = 0.6
_SMALLEST = 16


def free_memory(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).mem_get_info(device)[0]
    return min(psutil.virtual_memory().available, host_memory())


def shrink_to_fit(job: Job, memory: int, sharers: int) -> tuple[Job, list[str]]:
    """`sharers` ranks use the same `memory`. Returns the job, and what was changed in it."""
    small = job
    while sum(needs := _needs(small, sharers)) > memory * _USABLE_SHARE:
        steps = [_narrower, _fewer_tokens][:: 1 if needs[0] > needs[1] else -1]
        smaller = next((less for step in steps if (less := step(small)) != small), None)
        if smaller is None:
            raise UserError(
                f"Even shrunk, verify needs about {human_bytes(sum(needs) / _USABLE_SHARE)}, and "
                f"{human_bytes(memory)} are free. Lower model.num_layers or model.vocab_size."
            )
        small = smaller
    before, after = _sizes(job), _sizes(small)
    return small, [f"{key}: {before[key]} -> {n}" for key, n in after.items() if n != before[key]]


def _sizes(job: Job) -> dict[str, int | str]:
    model, train = job.config.model, job.config.train
    return {
        "the weights": "random" if model.path is None else "pretrained",
        "model.hidden_size": model.hidden_size,
        "model.head_dim": model.head_size,
        "model.moe.ffn_hidden_size": model.expert_width,
        "model.ffn_hidden_size": model.dense_width if _has_dense_layers(model) else 0,
        "train.seq_length": train.seq_length,
        "train.global_batch_size": train.global_batch_size,
        "train.micro_batch_size": job.micro_batch_size,
    }


def _needs(job: Job, sharers: int) -> tuple[float, float]:
    """Rough bytes for the parameters and for the activations, of the reference and the ranks."""
    model, layout = job.config.model, job.layout
    parameters, _ = skeleton(model).count_parameters()
    cut = layout.world_size // max(layout.size("replicate"), layout.size("expert_replicate"))
    # Weights, gradients and two moments; and for a rank, gathered weights with their gradients.
    held = 5 if job.lowest_precision == "fp32" else 6.5  # a second gradient, and cast weights
    state = 4 * parameters * (held + sharers * (4 / cut + 2 / layout.expert))
    heads = (model.num_attention_heads + model.key_value_heads) * model.head_size
    experts = 3 * model.moe.top_k * model.hidden_size + 4 * model.dense_width
    layer = 8 * model.hidden_size + 6 * heads + experts + 4 * model.moe.num_experts
    token = 4 * (model.num_layers * layer + 3 * (model.vocab_size or 0))
    return state, token * job.micro_batch_size * job.config.train.seq_length * (1 + sharers)


def _has_dense_layers(model: ModelConfig) -> bool:
    return len(model.moe_layers) < model.num_layers


def _halved(size: int, parts: int = 1) -> int:
    """`parts` must still divide it."""
    unit = math.lcm(8, parts)
    return min(size, max(_SMALLEST + -_SMALLEST % unit, size // (2 * unit) * unit))


def _narrower(job: Job) -> Job:
    model, parts = job.config.model, math.lcm(job.layout.tensor, job.layout.expert_tensor)
    hidden, head = _halved(model.hidden_size), _halved(model.head_size)
    shared = model.moe.shared_ffn_hidden_size and _halved(model.moe.shared_ffn_hidden_size, parts)
    moe = replace(
        model.moe, ffn_hidden_size=_halved(model.expert_width, parts), shared_ffn_hidden_size=shared
    )
    latent = model.latent
    if latent.kv_rank:
        rotated = min(_halved(model.rotated_size), head)
        ranks: Any = {
            key: _halved(n) for key in ("kv_rank", "q_rank") if (n := getattr(latent, key))
        }
        latent = replace(latent, rope_dim=rotated, value_dim=_halved(model.value_size), **ranks)
    dense = _halved(model.dense_width, parts) if _has_dense_layers(model) else None
    model = replace(
        model,
        path=None,  # its weights fit no longer
        revision=None,
        ignore_settings=[],
        latent=latent,
        hidden_size=hidden,
        head_dim=head,
        ffn_hidden_size=dense,
        expansion_ratio=None,
        moe=moe,
    )
    return replace(job, config=replace(job.config, model=model))


def _fewer_tokens(job: Job) -> Job:
    """Two micro-batches still test accumulation, and two sequences still test batching."""
    micro = min(job.micro_batch_size, 2)
    count = 2 if job.layout.pipeline == 1 else 2 * job.stages.least_micro_batches
    batch = min(job.micro_batches, count) * micro * job.layout.size("data")
    train = job.config.train
    shorter = _halved(train.seq_length, job.config.parallel.sizes.length_multiple)
    length = train.seq_length if batch < train.global_batch_size else shorter
    train = replace(train, seq_length=length, global_batch_size=batch)
    return replace(job, micro_batch_size=micro, config=replace(job.config, train=train))
