"""Preflight checks of the optimizer's storage settings against a layout."""

from dataclasses import replace

import torch

from meshmoe.trainer.config.job import Job
from meshmoe.trainer.engine.memory import model_state_bytes
from meshmoe.trainer.errors import NoEffectError
from meshmoe.trainer.parallel.blueprint import Blueprint
from meshmoe.trainer.parallel.placement import place_all
from meshmoe.trainer.parallel.plans import Selection, select_modules
from meshmoe.trainer.parallel.vision.apply import meta_encoder


def require_uncut_blocks(job: Job) -> None:
    """Refuse a layout whose shards would end inside a block of an 8-bit optimizer state."""
    config, blueprint = job.config, Blueprint.of(job)
    selection = select_modules(blueprint.unsharded, config)
    parts: list[tuple[torch.nn.Module, Job, Selection]]
    parts = [(blueprint.unsharded.without_vision(), job, selection)]
    if config.model.vision:
        root, selection = meta_encoder(blueprint, job)
        parts.append((root, job.vision_job(), selection))
    for model, its_job, selection in parts:
        placements = place_all(model, its_job, selection)
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                columns = placements[name].module_shape[-1]
                config.optimizer.require_whole_blocks(name, weight.shape, columns)


def require_lasting_copy(job: Job) -> None:
    """Refuse `optimizer.reuse_fp32_param` where it would save nothing."""
    optimizer = replace(job.config.optimizer, reuse_fp32_param=False)
    without = replace(job, config=replace(job.config, optimizer=optimizer))
    if model_state_bytes(job) != model_state_bytes(without):
        return
    cause = "this layout keeps no bf16 copy of a weight between its uses"
    remedy = "Leave it out, or use parallel.keep_weights_gathered=true"
    if job.precision != "bf16":
        cause, remedy = f"the run computes in {job.precision}", "Add precision=bf16"
    key = "optimizer.reuse_fp32_param"
    raise NoEffectError(f"{key} has no effect, as {cause}. {remedy}.", key)
