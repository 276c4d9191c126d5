"""Saves and loads slices of global tensors through `torch.distributed.checkpoint` (DCP).

DCP has two extension points, and we supply both:

- The *planners* tell DCP which slice of each global tensor this rank holds. On saving, DCP checks
  that all ranks' slices tile each tensor. On loading, it works out which stored chunks overlap
  each slice, which is what lets a run resume in another layout.
- The *storage* writes a safetensors file for each rank, and JSON. DCP's default storage pickles
  its metadata and has no checksums.
"""

import contextlib
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from meshmoe.launch.watchdog import note_progress, waiting_for_disk
from meshmoe.trainer.checkpoint.format import TENSORS, Chunk, FileRecord, RunState, TensorRecord
from meshmoe.trainer.checkpoint.ranges import open_tensors
from meshmoe.trainer.checkpoint.reading import Checkpoint, Damaged, raise_if_damaged
from meshmoe.trainer.checkpoint.writing import ChecksummedFile, chunks_header, write_metadata
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import Location, in_parallel

_FP32 = TensorProperties(dtype=torch.float32)
# A file's parts are uploaded one after another, so a rank sends several files at once.
_MAX_FILES_PER_RANK, _MIN_BYTES_PER_FILE = 8, 1 << 28
_BYTES_IN_FLIGHT = 1 << 27


class TensorSlice(NamedTuple):
    """A local tensor, and its position in the global tensor of which it is a slice."""

    tensor: Tensor
    offsets: tuple[int, ...]
    global_shape: tuple[int, ...]
    axes: tuple[str, ...]
    decode: Callable[[], Tensor] | None = None  # if `tensor` holds codes, returns their values

    def values(self) -> Tensor:
        """Return the values to save."""
        return self.tensor if self.decode is None else self.decode()

    @property
    def dcp_chunk(self) -> dcp.ChunkStorageMetadata:
        """The slice's offsets and sizes, as DCP takes them."""
        return dcp.ChunkStorageMetadata(torch.Size(self.offsets), self.tensor.shape)


class Upload(NamedTuple):
    """How a save goes to an object store. Rank 0 calls the functions, which may refuse it."""

    token: str  # is in each file's name, so that a dead attempt's rank cannot replace the file
    begin: Callable[[], None]  # before any rank writes
    before_manifest: Callable[[], None]


def save_distributed(
    folder: Location,
    slices: Mapping[str, TensorSlice],
    state: RunState,
    group: dist.ProcessGroup,
    assets: Mapping[str, bytes],
    upload: Upload | None = None,
) -> None:
    """Write a checkpoint from every rank's slices. A collective: rank 0's `state` is saved."""
    writer = _Writer(folder, group.rank(), slices, state, assets, upload)
    planner = _SavePlanner(slices, lambda name: slices[name].values())
    with _unwrapped_errors():
        dcp.save({}, storage_writer=writer, planner=planner, process_group=group)


def save_unsharded(
    folder: Location,
    tensors: Mapping[str, TensorRecord],
    fetch: Callable[[str], Tensor],
    state: RunState,
    assets: Mapping[str, bytes],
) -> None:
    """Write a checkpoint from one process, calling `fetch` for one global tensor at a time."""
    slices = {name: _empty_global(record, "meta") for name, record in tensors.items()}
    writer = _Writer(folder, 0, slices, state, assets)
    with _single_process():
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(slices, fetch), no_dist=True)


def load_slices(checkpoint: Checkpoint, slices: Mapping[str, TensorSlice]) -> None:
    """Fill the slices in place. It reads only what they cover, and needs no communication."""
    shapes = {name: record.shape for name, record in checkpoint.tensors.items()}
    absent = [name for name, one in slices.items() if shapes.get(name) != one.global_shape]
    raise_if_damaged(checkpoint.folder, [f"{TENSORS} has no {n} of its shape" for n in absent])

    reader = _Reader(checkpoint, list(slices))
    with _single_process():
        dcp.load({}, storage_reader=reader, planner=_LoadPlanner(slices), no_dist=True)
    # DCP silently leaves alone any elements that no chunk covers.
    unfilled = [n for n, one in slices.items() if reader.elements_read[n] != one.tensor.numel()]
    raise_if_damaged(checkpoint.folder, [f"the chunks of {n} do not tile it" for n in unfilled])


def load_tensor(checkpoint: Checkpoint, name: str) -> Tensor:
    """Return one global tensor of a checkpoint, on the CPU."""
    target = _empty_global(checkpoint.tensors[name], "cpu")
    load_slices(checkpoint, {name: target})
    return target.tensor


def fp32_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's values as little-endian fp32, without a copy where possible."""
    # After `Tensor.numpy`, the storage could never be resized again, which `reuse_fp32_param` does.
    values = np.from_dlpack(tensor.detach().to("cpu", torch.float32).contiguous().view(-1))
    return values.astype("<f4", copy=False).view("u1").data


@contextlib.contextmanager
def open_safetensors(path: Location, checksum: str | None = None) -> Iterator[Any]:
    """Open a safetensors file, and raise `Damaged` for any error in reading it."""
    try:
        with open_tensors(path, checksum) as file:
            yield file
    except (SafetensorError, OSError) as error:
        if isinstance(error, OSError) and not isinstance(path, Path):
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
        raise Damaged(f"{path} cannot be read as safetensors: {error}.") from None


class _SavePlanner(dcp.DefaultSavePlanner):
    """Plans one write for each non-empty slice. Its base class checks the tiling."""

    def __init__(self, slices: Mapping[str, TensorSlice], fetch: Callable[[str], Tensor]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._slices, self._fetch = slices, fetch

    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            dcp.WriteItem(
                MetadataIndex(name, one.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(one.dcp_chunk, _FP32, torch.Size(one.global_shape)),
            )
            for name, one in self._slices.items()
            if one.tensor.numel()
        ]
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._fetch(write_item.index.fqn)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Plans one read for each overlap between a wanted slice and a stored chunk."""

    def __init__(self, slices: Mapping[str, TensorSlice]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._slices = {name: one for name, one in slices.items() if one.tensor.numel()}

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        stored: Any = self.metadata.state_dict_metadata
        items = []
        for name, one in self._slices.items():
            items += create_read_items_for_chunk_list(name, stored[name], [one.dcp_chunk])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._slices[index.fqn].tensor


class _NoPlanChanges:
    """The steps of DCP's storage protocol in which we have nothing to do."""

    def reset(self, checkpoint_id: object = None) -> None: ...

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return True


class _Writer(_NoPlanChanges, dcp.StorageWriter):
    """Every rank writes its file in `write_data`, and then rank 0 writes the JSON in `finish`."""

    def __init__(
        self,
        folder: Location,
        rank: int,
        slices: Mapping[str, TensorSlice],
        state: RunState,
        assets: Mapping[str, bytes],
        upload: Upload | None = None,
    ) -> None:
        self._folder, self._slices, self._state, self._assets = folder, slices, state, assets
        self._stem, self._upload = f"rank-{rank:05d}", upload

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if isinstance(self._folder, Path):
            self._folder.mkdir(parents=True, exist_ok=True)
        elif self._upload is not None and is_coordinator:
            self._upload.begin()

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        if self._upload is None or not plan.items:
            return _completed(self._write_file(self._stem, plan.items, planner))
        sizes = [4 * self._slices[item.index.fqn].tensor.numel() for item in plan.items]
        count = max(1, min(_MAX_FILES_PER_RANK, sum(sizes) // _MIN_BYTES_PER_FILE))
        files: dict[str, list[dcp.WriteItem]] = {}
        for item, before in zip(plan.items, itertools.accumulate(sizes, initial=0), strict=False):
            stem = f"{self._stem}.{self._upload.token}-{before * count // sum(sizes)}"
            files.setdefault(stem, []).append(item)
        results = in_parallel(lambda stem: self._write_file(stem, files[stem], planner), files)
        return _completed([*itertools.chain(*results)])

    def _write_file(self, stem: str, items: list[dcp.WriteItem], planner: Any) -> list[WriteResult]:
        if not items:
            return []
        file_name = f"{stem}.safetensors"
        slices = {item.index.fqn: self._slices[item.index.fqn] for item in items}
        shapes = {name: one.tensor.shape for name, one in slices.items()}
        header = chunks_header(shapes, {name: one.offsets for name, one in slices.items()})
        file = ChecksummedFile(self._folder / file_name, header)
        for item in items:
            file.append(fp32_bytes(planner.resolve_data(item)))
        record = file.finish()

        results = []
        for item, one in zip(items, slices.values(), strict=True):
            chunk = Chunk(file_name, one.offsets, tuple(one.tensor.shape))
            results.append(WriteResult(item.index, one.tensor.nbytes, (chunk, one.axes, record)))
        return results

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        files: dict[str, FileRecord] = {}
        chunks: dict[str, list[Chunk]] = {}
        axes = {}
        for result in itertools.chain(*results):
            chunk, axes[result.index.fqn], record = result.storage_data
            files[chunk.file] = record
            chunks.setdefault(result.index.fqn, []).append(chunk)
        if self._upload is not None:
            self._upload.before_manifest()
        elif unseen := [name for name in files if not (self._folder / name).exists()]:
            raise UserError(f"rank 0 cannot see {unseen[0]}, so run_dir is not shared by all nodes")
        tensors = {}
        for name in sorted(chunks):
            shape = tuple(metadata.state_dict_metadata[name].size)
            tensors[name] = TensorRecord(shape, axes[name], tuple(chunks[name]))
        write_metadata(self._folder, "checkpoint", files, self._state, tensors, self._assets)


class _Reader(_NoPlanChanges, dcp.StorageReader):
    """Reads the named tensors of a checkpoint, and counts the elements that it fills."""

    def __init__(self, checkpoint: Checkpoint, names: list[str]) -> None:
        self._folder, self._files = checkpoint.folder, checkpoint.manifest.files
        self._tensors = {name: checkpoint.tensors[name] for name in names}
        self.elements_read: Counter[str] = Counter()

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        def describe(record: TensorRecord) -> dcp.TensorStorageMetadata:
            chunks = [
                dcp.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes))
                for chunk in record.chunks
            ]
            return dcp.TensorStorageMetadata(_FP32, torch.Size(record.shape), chunks)

        return dcp.Metadata({name: describe(record) for name, record in self._tensors.items()})

    def set_up_storage_reader(self, metadata: Any, *args: Any, **kwargs: Any) -> None: ...

    def read_data(self, plan: dcp.LoadPlan, planner: Any) -> Future[None]:
        by_file: dict[str, list[dcp.ReadItem]] = {}
        for item in plan.items:
            name, chunk = item.storage_index.fqn, item.storage_index.index
            assert chunk is not None
            by_file.setdefault(self._tensors[name].chunks[chunk].file, []).append(item)
            self.elements_read[name] += math.prod(item.lengths)
        for file_name, items in by_file.items():
            checksum = self._files[file_name].sha256
            with waiting_for_disk, open_safetensors(self._folder / file_name, checksum) as file:
                for batch in self._read_together(items):
                    read = partial(_read_item, file)
                    values = in_parallel(read, batch) if len(batch) > 1 else map(read, batch)
                    for item, tensor in zip(batch, values, strict=True):
                        planner.resolve_tensor(item).copy_(tensor)
                    note_progress()
        return _completed(None)

    def _read_together(self, items: list[dcp.ReadItem]) -> Iterator[list[dcp.ReadItem]]:
        """Group small reads from an object store, to hide its latency in bounded memory."""
        batch, size = [], 0
        for item in items:
            batch.append(item)
            size += 4 * math.prod(item.lengths)
            if size > _BYTES_IN_FLIGHT or isinstance(self._folder, Path):
                yield batch
                batch, size = [], 0
        yield batch


def _read_item(file: Any, item: dcp.ReadItem) -> Tensor:
    spans = zip(item.storage_offsets, item.lengths, strict=True)
    return file.get_slice(item.storage_index.fqn)[tuple(slice(at, at + n) for at, n in spans)]


def _empty_global(record: TensorRecord, device: str) -> TensorSlice:
    tensor = torch.empty(record.shape, device=device)
    return TensorSlice(tensor, (0,) * tensor.ndim, record.shape, record.axes)


def _completed(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


@contextlib.contextmanager
def _unwrapped_errors() -> Iterator[None]:
    """Raise the lowest rank's error. DCP wraps all ranks' errors in a `BaseException`."""
    try:
        yield
    except dcp.CheckpointException as wrapper:
        error, _ = wrapper.failures[min(wrapper.failures)]
        raise error from None


@contextlib.contextmanager
def _single_process() -> Iterator[None]:
    with warnings.catch_warnings(), _unwrapped_errors():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield
