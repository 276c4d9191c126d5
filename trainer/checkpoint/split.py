"""Splits a checkpoint into a file for each rank of another tool's layout, and merges such files.

Both directions work in one process, one tensor at a time. `meshmoe.shards` does the arithmetic.
"""

import contextlib
import itertools
import json
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from meshmoe.models.config import ModelConfig
from meshmoe.models.vision.encoder import is_vision
from meshmoe.shards import (
    Place,
    Shard,
    ShardError,
    Sharding,
    ZeroCut,
    merge_param,
    unmerge_param,
)
from meshmoe.trainer.checkpoint.format import MANIFEST, STATE, TENSORS, RunState, TensorRecord
from meshmoe.trainer.checkpoint.reading import Checkpoint, read_json
from meshmoe.trainer.checkpoint.storage import (
    fp32_bytes,
    load_tensor,
    open_safetensors,
    save_unsharded,
)
from meshmoe.trainer.checkpoint.writing import (
    ChecksummedFile,
    atomic_folder,
    safetensors_header,
    write_metadata,
)
from meshmoe.trainer.config.schema import parse
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import Location, children

_PLACES = "places"  # the key in a file's metadata that holds each tensor's `Place`
_TENSOR_PARALLEL_AXES = "heads", "width", "vocabulary"


@dataclass(frozen=True)
class SplitLayout:
    """The numbers of tensor-parallel, expert-parallel and ZeRO ranks to split for."""

    tp: int = 1
    ep: int = 1
    zero: int = 1

    def file_names(self) -> list[str]:
        """Return each rank's file name, in the order of `unmerge_param`'s shards."""
        ranks = itertools.product(range(self.zero), range(self.ep), range(self.tp))
        return [f"zero{zero}-ep{ep}-tp{tp}.safetensors" for zero, ep, tp in ranks]


def split(checkpoint: Checkpoint, out: Location, layout: SplitLayout) -> None:
    """Write the checkpoint's weights and optimizer state to `out`, as a file for each rank."""
    records = checkpoint.tensors
    model = parse(ModelConfig, checkpoint.state.config["model"], "model.")
    if layout.ep > 1 and not any("expert" in record.axes for record in records.values()):
        raise UserError(f"--ep {layout.ep} has nothing to shard: the checkpoint has no experts.")
    shardings = {name: _sharding(name, record, layout, model) for name, record in records.items()}
    with atomic_folder(out) as folder:
        files = [
            ChecksummedFile(folder / name, _header(records, shardings, rank))
            for rank, name in enumerate(layout.file_names())
        ]
        for name, sharding in shardings.items():
            shards = unmerge_param(load_tensor(checkpoint, name), sharding)
            for file, shard in zip(files, shards, strict=True):
                file.append(fp32_bytes(shard.tensor))
        written = {file.path.name: file.finish() for file in files}
        index = {name: replace(record, chunks=()) for name, record in records.items()}
        write_metadata(folder, "shards", written, checkpoint.state, index, checkpoint.read_assets())


def _count_heads(name: str, size: int, model: ModelConfig) -> tuple[int, bool]:
    """Return the heads in a `heads` axis of this size, and whether ranks may replicate them."""
    if is_vision(name.split("/")[1]):
        return model.vision.num_attention_heads, False
    number = re.search(r"layers\.(\d+)\.", name)
    layer = int(number[1]) if number else 0
    if shape := model.recurrent_shapes.get(model.mixer(layer)):
        return shape.key_heads, False
    if model.latent.kv_rank or ".sinks" in name:
        return model.num_attention_heads, False
    count = size // model.attention_shape(layer).head_size
    return count, count < model.num_attention_heads


def _sharding(name: str, record: TensorRecord, layout: SplitLayout, model: ModelConfig) -> Sharding:
    """Return how to shard one tensor, from the meaning of its axes.

    The library's tensor ranks are our expert and tensor ranks together, with experts outermost.
    """
    parts_by_dim: dict[int, int] = {}
    if "expert" in record.axes:
        parts_by_dim[record.axes.index("expert")] = layout.ep
    for dim, axis in enumerate(record.axes):
        if axis in _TENSOR_PARALLEL_AXES:
            parts_by_dim[dim] = layout.tp

    for dim, parts in list(parts_by_dim.items()):
        axis, count = record.axes[dim], record.shape[dim]
        if axis == "heads":
            count, are_kv_heads = _count_heads(name, count, model)
            if are_kv_heads and count < parts and parts % count == 0:
                parts_by_dim[dim] = parts = 1  # fewer KV heads than ranks: replicate them
        if count % parts:
            flag = "--ep" if axis == "expert" else "--tp"
            raise UserError(f"{flag} {parts} does not divide the {axis} axis of {name}, {count}.")

    sharding = Sharding(
        layout.zero, layout.ep * layout.tp, tuple(parts_by_dim), tuple(parts_by_dim.values())
    )
    if layout.zero == 1:
        return sharding
    return replace(sharding, zero=ZeroCut.even(sharding.part_shape(record.shape), layout.zero))


def _header(records: dict[str, TensorRecord], shardings: dict[str, Sharding], rank: int) -> bytes:
    shapes, places = {}, {}
    for name, sharding in shardings.items():
        place = Place(*divmod(rank, sharding.tensor_size), sharding)
        places[name] = place.to_dict()
        if sharding.zero is None:
            shapes[name] = sharding.part_shape(records[name].shape)
        else:
            span = sharding.zero.span(place.data_rank)
            shapes[name] = (span.stop - span.start,)
    return safetensors_header(shapes, {_PLACES: json.dumps(places)})


def merge(source: Location, out: Location) -> RunState:
    """Join the shard files in `source` into a checkpoint at `out`, and return its state.

    If there is no manifest, as when another tool has rewritten the shards, nothing is checksummed.
    """
    paths = sorted((one for one in children(source) if one.suffix == ".safetensors"), key=str)
    assets = {}
    if (source / MANIFEST).exists():
        checkpoint = Checkpoint.open(source)
        if checkpoint.manifest.kind != "shards":
            raise UserError(f"{source} is a checkpoint already. merge takes what split wrote.")
        checkpoint.require_checksums()
        assets = checkpoint.read_assets()
        paths = [source / name for name in checkpoint.payload_files if name not in assets]
    elif not paths:
        raise UserError(f"{source} has no .safetensors files. merge takes what split wrote.")
    state = read_json(source, STATE, RunState)
    records = read_json(source, TENSORS, dict[str, TensorRecord])

    with contextlib.ExitStack() as stack:
        files = {path: stack.enter_context(open_safetensors(path)) for path in paths}
        places = {path: _read_places(path, file) for path, file in files.items()}

        def merge_tensor(name: str) -> Tensor:
            try:
                merged = merge_param(
                    Shard(file.get_tensor(name), Place.from_dict(places[path][name]))
                    for path, file in files.items()
                    if name in places[path]
                )
            except ShardError as error:
                raise UserError(f"Cannot merge {name} of {source}: {error}.") from None
            if merged.shape != torch.Size(shape := records[name].shape):
                raise UserError(f"{name} merges to {tuple(merged.shape)}; {TENSORS} says {shape}.")
            return merged

        with atomic_folder(out) as folder:
            save_unsharded(folder, records, merge_tensor, state, assets)
    return state


def _read_places(path: Location, file: Any) -> dict[str, Any]:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        places = dict(json.loads(file.metadata()[_PLACES]))
        if places.keys() == set(file.keys()):
            return places
    raise UserError(f"{path} is no shard: its metadata has no '{_PLACES}' for its tensors.")
