"""Tells `torch.distributed.checkpoint` which box of each whole tensor a rank holds."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

FP32 = TensorProperties(dtype=torch.float32)


class Piece(NamedTuple):
    """The part of a whole tensor that starts at `offsets`."""

    tensor: Tensor
    offsets: tuple[int, ...]
    whole_shape: tuple[int, ...]
    axes: tuple[str, ...]

    @property
    def box(self) -> dcp.ChunkStorageMetadata:
        return dcp.ChunkStorageMetadata(torch.Size(self.offsets), self.tensor.shape)


class SavePieces(dcp.DefaultSavePlanner):
    """The planner that it extends makes sure that all ranks' boxes tile each tensor exactly."""

    def __init__(self, pieces: Mapping[str, Piece], fetch: Callable[[str], Tensor]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces, self._fetch = pieces, fetch

    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            dcp.WriteItem(
                MetadataIndex(name, piece.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(piece.box, FP32, torch.Size(piece.whole_shape)),
            )
            for name, piece in self._pieces.items()
            if piece.tensor.numel()
        ]
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._fetch(write_item.index.fqn)


class LoadPieces(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = {name: piece for name, piece in pieces.items() if piece.tensor.numel()}

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        stored: Any = self.metadata.state_dict_metadata
        return dcp.LoadPlan(
            [
                item
                for name, piece in self._pieces.items()
                for item in create_read_items_for_chunk_list(name, stored[name], [piece.box])
            ]
        )

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index.fqn].tensor
