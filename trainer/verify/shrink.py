"""Shrinks a job until the single-process reference fits in memory beside the layout.

The layout and the numbers of layers, heads and experts never change, so the plans match the same
modules and the same collectives run. Only the widths, the batch and the sequence length shrink.
"""

import math
from dataclasses import replace
from typing import Any

import psutil
import torch

from meshmoe.models.build import meta_model
from meshmoe.models.config import ModelConfig
from meshmoe.trainer.config.job import Job, TeacherModel
from meshmoe.trainer.config.train import STATE_BLOCK
from meshmoe.trainer.display import human_bytes
from meshmoe.trainer.engine.memory import host_memory
from meshmoe.trainer.errors import UserError

_USABLE_FRACTION = 0.6  # of the free memory, because the estimate is rough
_MIN_SIZE = 16


def free_memory(device: torch.device) -> int:
    """Return the bytes that are free on a GPU, or that this process may still use on the host."""
    if device.type != "cpu":
        return torch.get_device_module(device).mem_get_info(device)[0]
    return min(psutil.virtual_memory().available, host_memory())


def shrink_to_fit(job: Job, memory: int, ranks_per_device: int) -> tuple[Job, list[str]]:
    """Return a job that fits in `memory` bytes, and a line for each setting that was changed.

    The reference shares that memory with `ranks_per_device` ranks of the layout.
    """
    shrunk = job
    while True:
        state, activations = _estimate_bytes(shrunk, ranks_per_device)
        if state + activations <= memory * _USABLE_FRACTION:
            break
        # Shrink the larger of the two if that is still possible, and otherwise the smaller.
        ways = [_narrower, _fewer_tokens] if state > activations else [_fewer_tokens, _narrower]
        candidates = (shrink(shrunk) for shrink in ways)
        smaller = next((candidate for candidate in candidates if candidate != shrunk), None)
        if smaller is None:
            needed = human_bytes((state + activations) / _USABLE_FRACTION)
            raise UserError(
                f"Even shrunk, verify needs about {needed}, and {human_bytes(memory)} are free. "
                "Lower model.num_layers or model.vocab_size."
            )
        shrunk = smaller
    before, after = _settings(job), _settings(shrunk)
    changes = [f"{key}: {before[key]} -> {new}" for key, new in after.items() if new != before[key]]
    return shrunk, changes


def _settings(job: Job) -> dict[str, int | str]:
    """Return the settings whose changes are reported to the user."""
    model, train = job.config.model, job.config.train
    return {
        "the weights": "random" if model.path is None else "pretrained",
        "model.hidden_size": model.hidden_size,
        "model.head_dim": model.head_size,
        "model.moe.ffn_hidden_size": model.expert_width,
        "model.ffn_hidden_size": model.dense_width if model.mlp_layers else 0,
        "model.vision.hidden_size": model.vision.hidden_size,
        "model.vision.ffn_hidden_size": model.vision.ffn_hidden_size,
        "train.seq_length": train.seq_length,
        "train.global_batch_size": train.global_batch_size,
        "train.batch_size_ramp": str([list(entry) for entry in train.batch_size_ramp]),
        "train.micro_batch_size": job.micro_batch_size,
    }


def _estimate_bytes(job: Job, ranks_per_device: int) -> tuple[float, float]:
    """Roughly estimate the model state and the activations of the reference plus the ranks."""
    model, layout = job.config.model, job.layout
    parameters, _ = meta_model(model).count_parameters()
    # These count fp32 copies of the parameters. In low precision, the reference also holds a second
    # gradient and the cast weights.
    reference_copies = 5 if job.lowest_precision == "fp32" else 6.5
    # A rank holds shards of the weights, gradients and two moments, and all-gathered weights with
    # their gradients.
    shards = layout.world_size // max(layout.size("replicate"), layout.size("expert_replicate"))
    rank_copies = 4 / shards + 2 / layout.expert
    state = 4 * parameters * (reference_copies + ranks_per_device * rank_copies)

    if job.config.objective.kind == "dpo":
        state += 4 * parameters * (1 + ranks_per_device / shards)
    if job.teacher is not None:
        teacher, _ = meta_model(job.teacher.model).count_parameters()
        state += 4 * teacher * (1.5 + ranks_per_device * (1 / shards + 1 / layout.expert))

    # These count activation elements for each token.
    attention = (model.num_attention_heads + model.key_value_heads) * model.head_size
    for shape in model.recurrent_shapes.values():  # the chunked form keeps about twice as much
        attention = max(attention, 2 * shape.value_heads * (shape.key_size + shape.value_size))
    experts = 3 * model.moe.top_k * model.hidden_size + 4 * model.dense_width
    layer = 8 * model.hidden_size + 6 * attention + experts + 4 * model.moe.num_experts
    bytes_per_token = 4 * (len(model.all_layers) * layer + 3 * (model.vocab_size or 0))
    if job.trains_on_images:  # as if every token were part of an image
        vision = model.vision
        bytes_per_token += 4 * vision.patches_per_token * vision.saved_values_in(vision.num_layers)
    tokens = job.micro_batch_size * job.config.train.seq_length
    return state, bytes_per_token * tokens * (1 + ranks_per_device)


def _halved(size: int, multiple: int = 1) -> int:
    """Return about half of `size`, as a multiple of 8 and of `multiple`. Small sizes stay."""
    unit = math.lcm(8, multiple)
    smallest = math.ceil(_MIN_SIZE / unit) * unit
    return min(size, max(smallest, size // (2 * unit) * unit))


def _narrower(job: Job) -> Job:
    """Halve the widths of the model and of any teacher."""
    multiple = math.lcm(job.layout.tensor, job.layout.expert_tensor, job.vision_layout.tensor)
    block = STATE_BLOCK if job.config.optimizer.state_dtype == "int8" else 1
    model = _narrower_model(job.config.model, multiple * block, block)
    lora = replace(job.config.lora, path=None)
    teacher = job.teacher and TeacherModel(_narrower_model(job.teacher.model, multiple), None)
    return replace(job, config=replace(job.config, model=model, lora=lora), teacher=teacher)


def _narrower_model(model: ModelConfig, multiple: int, head_multiple: int = 1) -> ModelConfig:
    """Halve a model's widths, keeping them a `multiple` of the tensor-parallel sizes."""
    head_size = _halved(model.head_size, head_multiple)
    shared_width = model.moe.shared_ffn_hidden_size
    moe = replace(
        model.moe,
        ffn_hidden_size=_halved(model.expert_width, multiple),
        shared_ffn_hidden_size=_halved(shared_width, multiple) if shared_width else shared_width,
        latent_size=model.moe.latent_size and _halved(model.moe.latent_size),
    )
    latent = model.latent
    if latent.kv_rank:  # MLA
        sizes: dict[str, Any] = {
            "kv_rank": _halved(latent.kv_rank),
            "q_rank": _halved(latent.q_rank) if latent.q_rank else latent.q_rank,
            "rope_dim": min(_halved(model.rotary_dim), head_size),
            "value_dim": _halved(model.value_size, head_multiple),
        }
        latent = replace(latent, **sizes)
    rope, pairs = model.rope, int(head_size * model.rope.fraction) // 2
    if rope.scaling.kind == "longrope":  # it has a factor for each frequency
        short, long = rope.scaling.short_factor[:pairs], rope.scaling.long_factor[:pairs]
        rope = replace(rope, scaling=replace(rope.scaling, short_factor=short, long_factor=long))
    if vision := model.vision:
        hidden = vision.num_attention_heads * _halved(vision.head_size, head_multiple)
        vision = replace(
            vision, hidden_size=hidden, ffn_hidden_size=_halved(vision.ffn_hidden_size, multiple)
        )
    return replace(
        model,
        vision=vision,
        **_narrower_mixers(model),
        rope=rope,
        path=None,  # the pretrained weights no longer have the right shapes
        revision=None,
        ignore_settings=[],
        latent=latent,
        hidden_size=_halved(model.hidden_size),
        head_dim=head_size,
        ffn_hidden_size=_halved(model.dense_width, multiple) if model.mlp_layers else None,
        expansion_ratio=None,
        moe=moe,
    )


def _narrower_mixers(model: ModelConfig) -> dict[str, Any]:
    """Return the sections of the other token mixers that are in use, with their heads halved."""
    keys = {"delta_net": ["key_dim", "value_dim"], "mamba": ["head_dim", "state_size"]}
    keys = {name: keys[name] for name in model.recurrent_shapes}
    if model.full_attention.head_dim:
        keys["full_attention"] = ["head_dim"]
    sections = {name: getattr(model, name) for name in keys}
    return {
        name: replace(section, **{key: _halved(getattr(section, key)) for key in keys[name]})
        for name, section in sections.items()
    }


def _fewer_tokens(job: Job) -> Job:
    """Reduce the batch to its minimum or, if it is already there, halve the sequence length."""
    # Two sequences still test batching, and two micro-batches still test gradient accumulation.
    micro_batch_size = min(job.micro_batch_size, 2)
    micro_batches = 2 if job.layout.pipeline == 1 else 2 * job.stages.min_micro_batches
    batch_size = min(job.micro_batches, micro_batches) * micro_batch_size * job.layout.size("data")
    train = job.config.train
    length = train.seq_length
    if batch_size >= train.global_batch_size:
        length = _halved(length, job.config.parallel.sizes.length_multiple)
    least = job.stages.min_micro_batches * micro_batch_size * job.layout.size("data")
    ramp = [(1, least)] if train.batch_size_ramp and least < batch_size else []
    train = replace(train, seq_length=length, global_batch_size=batch_size, batch_size_ramp=ramp)
    return replace(job, micro_batch_size=micro_batch_size, config=replace(job.config, train=train))
