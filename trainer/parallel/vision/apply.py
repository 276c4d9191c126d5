"""Applies `vision_plan` to the encoder, with the same steps that the decoder's plans take."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from meshmoe.models.layers.module import style_of, wrap
from meshmoe.models.vision.encoder import VISION, VisionEncoder
from meshmoe.models.vision.images import ImageBatch
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.parallel.blueprint import Blueprint
from meshmoe.trainer.parallel.fsdp.units import Units
from meshmoe.trainer.parallel.materialise import (
    bind_modules,
    materialise,
    resident_weights,
    shrink_parameters,
)
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.plans import Selection
from meshmoe.trainer.parallel.tensor.apply import tensor_wrappers
from meshmoe.trainer.parallel.tensor.plan import TensorSelection
from meshmoe.trainer.parallel.vision.encoder import EncoderShard, ShardedEncoder
from meshmoe.trainer.parallel.vision.routes import Routes


class EncoderRoot(nn.Module):
    """Holds the encoder under its name in the full model, and is its root FSDP unit."""

    def __init__(self, encoder: VisionEncoder) -> None:
        super().__init__()
        self.vision = encoder

    def forward(self, batch: ImageBatch | None, dtype: torch.dtype) -> Tensor | None:
        return None if batch is None else self.vision(batch, dtype)


def meta_encoder(blueprint: Blueprint, job: Job) -> tuple[EncoderRoot, Selection]:
    """Build the encoder on the meta device, and choose what FSDP and the tensor axis shard."""
    with torch.device("meta"):
        root = EncoderRoot(VisionEncoder(job.config.model))
    blueprint.adapt(root)
    layers = [f"{VISION}.layers.{number}" for number in range(len(root.vision.layers))]
    tensor = TensorSelection()
    if job.vision_layout.tensor > 1:
        styles = {name: style_of(module).tensor for name, module in root.named_modules()}
        sharded = (name for name, style in styles.items() if style in ("mixer", "mlp"))
        tensor = TensorSelection(sharded=frozenset(sharded))
    return root, Selection(units=layers, layers=layers, tensor=tensor)


def planned_encoder(
    job: Job, meshes: Meshes, blueprint: Blueprint, selection: Selection
) -> Callable[[], ShardedEncoder]:
    """Apply the plan on the meta device. Return a function that allocates the encoder, unfilled.

    `meshes` and `selection` are the decoder's. This is a collective, as it creates process groups.
    """
    own = meshes.of_part(job.vision_layout, job.first_vision_rank)
    group = meshes.new_world_group()
    allocate_shard = _planned_shard(job, own, blueprint) if own.is_member else lambda: None
    spans = job.stages.held_by(meshes["pipeline"].rank).values() if meshes.is_member else ()
    readers = list(filter(job.config.model.takes_image_features, spans))
    routes = Routes(job, meshes.global_rank, sequence_parallel=bool(selection.tensor.sequence))
    return lambda: ShardedEncoder(
        job, allocate_shard(), own, group, routes, readers, blueprint.vision_backward_layers
    )


def _planned_shard(job: Job, meshes: Meshes, blueprint: Blueprint) -> Callable[[], EncoderShard]:
    root, selection = meta_encoder(blueprint, job)
    job = job.vision_job()
    placements = shrink_parameters(root, job, selection)
    bind_modules(root, job, meshes, selection)
    for name, wrapper in tensor_wrappers(root, selection.tensor, meshes["tensor"]).items():
        wrap(root.get_submodule(name), wrapper)
    units = Units(root, job, meshes, selection)

    def allocate() -> EncoderShard:
        shards = materialise(root, job, meshes, placements)
        return EncoderShard(root, units, resident_weights(root, job, units), shards)

    return allocate
