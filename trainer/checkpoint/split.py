"""A whole checkpoint to a file for each rank of another tool's layout, and back."""

import contextlib
import itertools
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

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
from meshmoe.trainer.checkpoint.storage import as_bytes, opened, read_whole, write_alone
from meshmoe.trainer.checkpoint.writing import ChecksummedFile, new_folder, safetensors_header, seal
from meshmoe.trainer.errors import UserError

_PLACES = "places"
_TENSOR_AXES = "heads", "width", "vocabulary"


@dataclass(frozen=True)
class Sizes:
    tp: int = 1
    ep: int = 1
    zero: int = 1

    def file_names(self) -> list[str]:
        """In the order of `unmerge_param`'s shards."""
        ranks = itertools.product(range(self.zero), range(self.ep), range(self.tp))
        return [f"zero{zero}-ep{ep}-tp{tp}.safetensors" for zero, ep, tp in ranks]


def _sharding(name: str, record: TensorRecord, sizes: Sizes, model: dict[str, Any]) -> Sharding:
    """The expert and tensor ranks together are the library's tensor ranks, experts outermost."""
    cuts = {dim: sizes.tp for dim, axis in enumerate(record.axes) if axis in _TENSOR_AXES}
    if "expert" in record.axes:
        cuts = {record.axes.index("expert"): sizes.ep, **cuts}
    for dim, parts in list(cuts.items()):
        axis, count = record.axes[dim], record.shape[dim]
        if axis == "heads" and model.get("latent", {}).get("kv_rank"):
            count = model["num_attention_heads"]
        elif axis == "heads":
            count //= model["head_dim"] or model["hidden_size"] // model["num_attention_heads"]
            if count < min(parts, model["num_attention_heads"]) and parts % count == 0:
                cuts[dim] = parts = 1  # fewer key-value heads than ranks: all get all of them
        if count % parts:
            flag = "--ep" if axis == "expert" else "--tp"
            raise UserError(f"{flag} {parts} does not divide the {axis} axis of {name}, {count}.")
    plain = Sharding(sizes.zero, sizes.ep * sizes.tp, tuple(cuts), tuple(cuts.values()))
    if sizes.zero == 1:
        return plain
    return replace(plain, zero=ZeroCut.even(plain.part_shape(record.shape), sizes.zero))


def split(checkpoint: Checkpoint, out: Path, sizes: Sizes) -> None:
    records, model = checkpoint.tensors, checkpoint.state.config["model"]
    if sizes.ep > 1 and not any("expert" in record.axes for record in records.values()):
        raise UserError(f"--ep {sizes.ep} has nothing to spread: the model has no experts.")
    targets = {name: _sharding(name, record, sizes, model) for name, record in records.items()}
    with new_folder(out) as folder:
        files = [
            ChecksummedFile(folder / name, _header(records, targets, index))
            for index, name in enumerate(sizes.file_names())
        ]
        for name, target in targets.items():
            shards = unmerge_param(read_whole(checkpoint, name), target)
            for file, shard in zip(files, shards, strict=True):
                file.append(as_bytes(shard.tensor))
        written = {file.path.name: file.finish() for file in files}
        index = {name: replace(record, chunks=()) for name, record in records.items()}
        seal(folder, "shards", written, checkpoint.state, index, checkpoint.files)


def _header(records: dict[str, TensorRecord], targets: dict[str, Sharding], index: int) -> bytes:
    shapes, places = {}, {}
    for name, target in targets.items():
        place = Place(*divmod(index, target.tensor_size), target)
        shapes[name], places[name] = target.part_shape(records[name].shape), place.to_dict()
        if target.zero is not None:
            span = target.zero.span(place.data_rank)
            shapes[name] = (span.stop - span.start,)
    return safetensors_header(shapes, {_PLACES: json.dumps(places)})


def merge(source: Path, out: Path) -> RunState:
    """Without a manifest, as when another tool has written the shards, nothing is checksummed."""
    paths, carried = sorted(source.glob("*.safetensors")), {}
    if (source / MANIFEST).exists():
        listed = Checkpoint.open(source)
        if listed.manifest.kind != "shards":
            raise UserError(f"{source} is a checkpoint already. merge takes what split wrote.")
        listed.require_checksums()
        carried = listed.files
        paths = [source / name for name in listed.tensor_files if name not in carried]
    elif not paths:
        raise UserError(f"{source} has no .safetensors files. merge takes what split wrote.")
    state = read_json(source, STATE, RunState)
    records = read_json(source, TENSORS, dict[str, TensorRecord])
    with contextlib.ExitStack() as stack:
        files = {path: stack.enter_context(opened(path)) for path in paths}
        places = {path: _places(path, file) for path, file in files.items()}

        def fetch(name: str) -> Tensor:
            try:
                whole = merge_param(
                    Shard(file.get_tensor(name), Place.from_dict(places[path][name]))
                    for path, file in files.items()
                    if name in places[path]
                )
            except ShardError as error:
                raise UserError(f"Cannot merge {name} of {source}: {error}.") from None
            if whole.shape != torch.Size(shape := records[name].shape):
                raise UserError(f"{name} merges to {tuple(whole.shape)}; {TENSORS} says {shape}.")
            return whole

        with new_folder(out) as folder:
            write_alone(folder, records, fetch, state, carried)
    return state


def _places(path: Path, file: Any) -> dict[str, Any]:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        places = dict(json.loads(file.metadata()[_PLACES]))
        if places.keys() == set(file.keys()):
            return places
    raise UserError(f"{path} is no shard: its metadata has no '{_PLACES}' for its tensors.")
