"""The frozen base of a LoRA run, and the merged weights of its checkpoints.

Such a checkpoint holds only the adapters. Its `base.json` says how to make the other weights again:
from a pinned model, perhaps upcycled, and from a seed for whatever that model lacks.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from meshmoe.models.adapters import adapter_of, is_adapter
from meshmoe.models.build import meta_model
from meshmoe.models.config import ModelConfig
from meshmoe.models.kernels.nf4 import BLOCK, Nf4Layout
from meshmoe.models.layers.parameters import initialise_shard, parameter_specs
from meshmoe.trainer.checkpoint import history
from meshmoe.trainer.checkpoint.format import BASE, MODEL, BaseRecord
from meshmoe.trainer.checkpoint.reading import Checkpoint, read_json
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.parallel.blueprint import Blueprint
from meshmoe.trainer.pretrained import pinned
from meshmoe.trainer.pretrained.huggingface import HuggingFaceSource
from meshmoe.trainer.pretrained.pinned import Hasher
from meshmoe.trainer.pretrained.saved import lora_config, model_config
from meshmoe.trainer.pretrained.source import CheckpointSource, Shape, WeightSource
from meshmoe.trainer.pretrained.upcycle import UpcycledSource, dense_config
from meshmoe.trainer.stores import locate


def saved_base(checkpoint: Checkpoint, moved_to: str | None) -> BaseRecord:
    """Return a LoRA checkpoint's record of its base, which may have `moved_to` another path."""
    record: BaseRecord = read_json(checkpoint.folder, BASE, BaseRecord)
    if moved_to is None or record.source is None:
        return record
    moved = pinned.unpinned(moved_to, record.source.revision)
    return replace(record, source=replace(moved, files=record.source.files))


def pin_base(record: BaseRecord, hasher: Hasher, option: str) -> BaseRecord:
    """Add the base's checksums, or check them. `option` is how a user says where it has moved."""
    if record.source is None:
        return record
    remedy = f"The checkpoint holds only adapters. Restore the base, or give its path as {option}."
    return replace(record, source=pinned.pin(record.source, hasher, "The base model", remedy))


class BaseSource:
    """Every parameter of a base: from its source, or else drawn from its seed."""

    def __init__(self, record: BaseRecord, model: ModelConfig) -> None:
        self._seed, self._std = record.seed, model.init_std
        self._source = self._open(record, model)
        meta = meta_model(model)
        self._specs = parameter_specs(meta)
        self.shapes = {name: tuple(weight.shape) for name, weight in meta.named_parameters()}
        self._loaded = dict(self._source.shapes) if self._source else {}
        self.shapes |= self._loaded

    @staticmethod
    def _open(record: BaseRecord, model: ModelConfig) -> WeightSource | None:
        if (origin := record.source) is None:
            return None
        source: WeightSource
        if history.is_checkpoint(locate(origin.path)):
            source = CheckpointSource(Checkpoint.open(locate(origin.path)))
        else:
            stored = dense_config(model) if record.upcycled else model
            stored = replace(stored, path=origin.path, revision=origin.revision)
            source = HuggingFaceSource(stored, compare_tied_head=False)
        return UpcycledSource(source, model, record.seed) if record.upcycled else source

    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        if self._source is not None and name in self._loaded:
            self._source.read(name, target, offsets)
            return
        place = {"shape": self.shapes[name], "offsets": offsets}
        initialise_shard(target, name, self._specs[name], **place, seed=self._seed, std=self._std)


class MergedSource:
    """The weights that a LoRA checkpoint computes with: W + (alpha / rank) B A, slice by slice.

    W is rounded as the run stored it, so an NF4 base is merged in its dequantised form.
    """

    def __init__(self, checkpoint: Checkpoint, record: BaseRecord, prefix: str = MODEL) -> None:
        config = RunConfig(model=model_config(checkpoint), lora=lora_config(checkpoint))
        self._base = BaseSource(record, config.model)
        self._saved = CheckpointSource(checkpoint, prefix)
        self._saved_shapes, self._lora = self._saved.shapes, config.lora
        stored = Blueprint(config, checkpoint.state.config["precision"]).unsharded
        self._dtypes = {name: weight.dtype for name, weight in stored.named_parameters()}
        self._specs = parameter_specs(stored)
        buffers = {n: shape for n, shape in self._saved_shapes.items() if not is_adapter(n)}
        self.shapes = {
            name: self._base.shapes[name] for name in self._specs if not is_adapter(name)
        }
        self.shapes |= buffers

    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        if name in self._saved_shapes:
            self._saved.read(name, target, offsets)
        elif target.ndim > 2 and len(target) > 1:  # an expert at a time
            for index in range(len(target)):
                self.read(name, target[index : index + 1], (offsets[0] + index, *offsets[1:]))
        elif target.numel():
            values = self._stored_values(name, tuple(target.shape), offsets)
            if (names := adapter_of(name)) and names.a in self._saved_shapes:
                values += self._update(names.a, names.b, tuple(target.shape), offsets)
            target.copy_(values)

    def _stored_values(self, name: str, shape: Shape, offsets: Shape) -> Tensor:
        if (layout := self._specs[name].nf4) is None:
            self._base.read(name, values := torch.empty(shape), offsets)
            return values.to(self._dtypes[name]).float()
        # Widen the slice to entire blocks.
        dim = len(shape) - (2 if layout.transposed else 1)
        start = offsets[dim] - offsets[dim] % BLOCK
        size = min(layout.size, math.ceil((offsets[dim] + shape[dim]) / BLOCK) * BLOCK) - start
        values = torch.empty(*shape[:dim], size, *shape[dim + 1 :])
        self._base.read(name, values, (*offsets[:dim], start, *offsets[dim + 1 :]))
        blocks = Nf4Layout(size, layout.transposed)
        values = blocks.unpack(blocks.pack(values), torch.float32)
        return values.narrow(dim, offsets[dim] - start, shape[dim])

    def _update(self, a_name: str, b_name: str, shape: Shape, offsets: Shape) -> Tensor:
        rank, stack = self._lora.rank, int(len(shape) > 2)
        a, b = torch.empty(*shape[:stack], rank, shape[-1]), torch.empty(*shape[:-1], rank)
        self._saved.read(a_name, a, (*offsets[:stack], 0, offsets[-1]))
        self._saved.read(b_name, b, (*offsets[:-1], 0))
        return b @ a.view(rank, -1) * (self._lora.alpha / rank)


def checkpoint_source(
    checkpoint: Checkpoint,
    hasher: Hasher | None = pinned.hash_here,
    moved_to: str | None = None,
    option: str = "--source",
    prefix: str = MODEL,
) -> WeightSource:
    """Return a checkpoint's full weights, with any adapters merged into their checked base."""
    if not checkpoint.has_adapters:
        return CheckpointSource(checkpoint, prefix)
    record = saved_base(checkpoint, moved_to)
    return MergedSource(checkpoint, pin_base(record, hasher, option) if hasher else record, prefix)
