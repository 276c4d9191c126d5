"""Storage for `torch.distributed.checkpoint`: a safetensors file for each rank, and JSON.

Its own storage pickles, and checks nothing that it reads.
"""

import contextlib
import itertools
import json
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from meshmoe.launch.watchdog import note_progress, waiting_for_disk
from meshmoe.trainer.checkpoint.format import TENSORS, Chunk, FileRecord, RunState, TensorRecord
from meshmoe.trainer.checkpoint.planners import FP32, LoadPieces, Piece, SavePieces
from meshmoe.trainer.checkpoint.reading import Checkpoint, Damaged, require_whole
from meshmoe.trainer.checkpoint.writing import ChecksummedFile, safetensors_header, seal
from meshmoe.trainer.errors import UserError


def as_bytes(tensor: Tensor) -> memoryview:
    values = tensor.to("cpu", torch.float32).contiguous().view(-1).numpy()
    return values.astype("<f4", copy=False).view("u1").data


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class _AsPlanned:
    """The steps of the storage protocol for which there is nothing to do."""

    def reset(self, checkpoint_id: object = None) -> None: ...

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return True


class _Writer(_AsPlanned, dcp.StorageWriter):
    def __init__(
        self,
        folder: Path,
        rank: int,
        pieces: Mapping[str, Piece],
        state: RunState,
        carried: Mapping[str, bytes],
    ) -> None:
        self._folder, self._pieces, self._state, self._carried = folder, pieces, state, carried
        self._name = f"rank-{rank:05d}.safetensors"

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        pieces = {item.index.fqn: self._pieces[item.index.fqn] for item in plan.items}
        # As torch's HuggingFaceStorageReader wants them, so that it can read the folder too.
        places = {name: {"saved_offsets": piece.offsets} for name, piece in pieces.items()}
        shapes = {name: piece.tensor.shape for name, piece in pieces.items()}
        header = safetensors_header(shapes, {"DCP_SHARDING_INFO": json.dumps(places)})
        file = ChecksummedFile(self._folder / self._name, header)
        for item in plan.items:
            file.append(as_bytes(planner.resolve_data(item)))
        record, results = file.finish(), []
        for item, piece in zip(plan.items, pieces.values(), strict=True):
            chunk = Chunk(self._name, piece.offsets, tuple(piece.tensor.shape))
            results.append(
                WriteResult(item.index, piece.tensor.nbytes, (chunk, piece.axes, record))
            )
        if not results:
            file.path.unlink()
        return _done(results)

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        files: dict[str, FileRecord] = {}
        chunks: dict[str, list[Chunk]] = {}
        axes = {}
        for result in itertools.chain(*results):
            chunk, axes[result.index.fqn], record = result.storage_data
            files[chunk.file] = record
            chunks.setdefault(result.index.fqn, []).append(chunk)
        if unseen := [name for name in files if not (self._folder / name).exists()]:
            raise UserError(f"rank 0 cannot see {unseen[0]}, so run_dir is not shared by all nodes")
        tensors = {
            name: TensorRecord(tuple(metadata.state_dict_metadata[name].size), axes[name], (*own,))
            for name, own in sorted(chunks.items())
        }
        seal(self._folder, "checkpoint", files, self._state, tensors, self._carried)


class _Reader(_AsPlanned, dcp.StorageReader):
    def __init__(self, checkpoint: Checkpoint, names: list[str]) -> None:
        self._folder = checkpoint.folder
        self._tensors = {name: checkpoint.tensors[name] for name in names}

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        def stored(record: TensorRecord) -> dcp.TensorStorageMetadata:
            boxes = [(torch.Size(c.offsets), torch.Size(c.sizes)) for c in record.chunks]
            chunks = list(itertools.starmap(dcp.ChunkStorageMetadata, boxes))
            return dcp.TensorStorageMetadata(FP32, torch.Size(record.shape), chunks)

        return dcp.Metadata({name: stored(record) for name, record in self._tensors.items()})

    def set_up_storage_reader(self, metadata: Any, *args: Any, **kwargs: Any) -> None: ...

    def read_data(self, plan: dcp.LoadPlan, planner: Any) -> Future[None]:
        self.elements: Counter[str] = Counter()
        by_file: dict[str, list[dcp.ReadItem]] = {}
        for item in plan.items:
            where = item.storage_index
            assert where.index is not None
            by_file.setdefault(self._tensors[where.fqn].chunks[where.index].file, []).append(item)
            self.elements[where.fqn] += math.prod(item.lengths)
        for name, items in by_file.items():
            with waiting_for_disk, opened(self._folder / name) as file:
                for item in items:
                    box = zip(item.storage_offsets, item.lengths, strict=True)
                    part = tuple(slice(start, start + size) for start, size in box)
                    planner.resolve_tensor(item).copy_(file.get_slice(item.storage_index.fqn)[part])
                    note_progress()
        return _done(None)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise Damaged(f"{path} cannot be read as safetensors: {error}.") from None


@contextlib.contextmanager
def _first_failure() -> Iterator[None]:
    """torch gives every rank all ranks' errors, in a wrapper that is no `Exception`."""
    try:
        yield
    except dcp.CheckpointException as wrapper:
        error, _ = wrapper.failures[min(wrapper.failures)]
        raise error from None


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    with warnings.catch_warnings(), _first_failure():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield


def write_together(
    folder: Path,
    pieces: Mapping[str, Piece],
    state: RunState,
    group: dist.ProcessGroup,
    carried: Mapping[str, bytes],
) -> None:
    """A collective. Rank 0's `state` and `carried` files are those that are kept."""
    writer = _Writer(folder, group.rank(), pieces, state, carried)
    planner = SavePieces(pieces, lambda name: pieces[name].tensor)
    with _first_failure():
        dcp.save({}, storage_writer=writer, planner=planner, process_group=group)


def write_alone(
    folder: Path,
    tensors: Mapping[str, TensorRecord],
    fetch: Callable[[str], Tensor],
    state: RunState,
    carried: Mapping[str, bytes],
) -> None:
    """`fetch` is asked for one whole tensor at a time."""
    pieces = {name: _whole(record, "meta") for name, record in tensors.items()}
    writer = _Writer(folder, 0, pieces, state, carried)
    with _alone():
        dcp.save({}, storage_writer=writer, planner=SavePieces(pieces, fetch), no_dist=True)


def read_into(checkpoint: Checkpoint, pieces: Mapping[str, Piece]) -> None:
    """Reads only what the pieces cover, with no other rank's help."""
    shapes = {name: record.shape for name, record in checkpoint.tensors.items()}
    unfit = [name for name, piece in pieces.items() if shapes.get(name) != piece.whole_shape]
    require_whole(checkpoint.folder, [f"{TENSORS} has no {name} of its shape" for name in unfit])
    reader = _Reader(checkpoint, list(pieces))
    with _alone():
        dcp.load({}, storage_reader=reader, planner=LoadPieces(pieces), no_dist=True)
    short = [
        name for name, piece in pieces.items() if reader.elements[name] != piece.tensor.numel()
    ]
    require_whole(checkpoint.folder, [f"the chunks of {name} do not tile it" for name in short])


def read_whole(checkpoint: Checkpoint, name: str) -> Tensor:
    piece = _whole(checkpoint.tensors[name], "cpu")
    read_into(checkpoint, {name: piece})
    return piece.tensor


def _whole(record: TensorRecord, device: str) -> Piece:
    tensor = torch.empty(record.shape, device=device)
    return Piece(tensor, (0,) * tensor.ndim, record.shape, record.axes)
