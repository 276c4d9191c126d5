"""Turns a batch of full sequences into what a model takes: its local tokens, and their context."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from meshmoe.models.context import PassContext
from meshmoe.models.mtp import MtpTargets
from meshmoe.models.vision.images import Image
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.parallel.context.attention import local_positions
from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.parallel.pipeline.stage import MicroBatch

Choices = Mapping[int, Tensor]  # a micro-batch's expert ids [B, S, K] by layer, as `verify` forces


def make_context(batch: Batch, **settings: Any) -> PassContext:
    """Build the context for running full sequences through an unsharded model."""
    positions = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)[None]
    images = [
        Image(one.row, one.start, one.grid, torch.from_numpy(one.patches())) for one in batch.images
    ]
    return PassContext(
        positions,
        batch.token_mask,
        batch.samples,
        documents=batch.documents,
        mrope_positions=batch.mrope_positions,
        images=images,
        **settings,
    )


def local_micro_batch(
    model: ShardedModel, batch: Batch, forced: Choices | None = None, **settings: Any
) -> MicroBatch:
    """Take this rank's context-parallel positions of a batch of full sequences."""
    seq_length = batch.tokens.shape[1]
    positions = local_positions(seq_length, model.meshes)

    def local(tensor: Tensor) -> Tensor:
        return tensor if len(positions) == seq_length else tensor.index_select(1, positions)

    if (targets := settings.get("mtp_targets")) is not None:
        settings["mtp_targets"] = MtpTargets(*map(local, targets))
    context = PassContext(
        positions[None],
        local(batch.token_mask),
        batch.samples,
        seq_length=seq_length,
        documents=batch.documents,
        mrope_positions=None if batch.mrope_positions is None else local(batch.mrope_positions),
        dtype=model.dtype,
        forced_choices={layer: local(choices) for layer, choices in (forced or {}).items()},
        **settings,
    )
    return MicroBatch(local(batch.tokens), local(batch.labels), context)
