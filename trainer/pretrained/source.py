"""Where a model's starting weights come from, a box at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from meshmoe.models.layers.parameters import saved_buffers
from meshmoe.trainer.checkpoint.format import MODEL
from meshmoe.trainer.checkpoint.planners import Piece
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.checkpoint.storage import read_into

Shape = tuple[int, ...]


class Source(Protocol):
    @property
    def shapes(self) -> Mapping[str, Shape]:
        """What it gives, under our names."""

    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        """Fill `target`, the box that starts at `offsets`, and read nothing else."""


@dataclass(frozen=True)
class Saved:
    """One of our own checkpoints."""

    checkpoint: Checkpoint

    @property
    def shapes(self) -> Mapping[str, Shape]:
        return self.checkpoint.model_shapes

    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        record = self.checkpoint.tensors[MODEL + name]
        piece = Piece(target, offsets, record.shape, record.axes)
        read_into(self.checkpoint, {MODEL + name: piece})


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """All that is saved of it. A lone number is saved as a list of one."""
    buffers = {name: one if one.ndim else one.view(1) for name, one in saved_buffers(model).items()}
    return {name: weight.detach() for name, weight in model.named_parameters()} | buffers


def shapes_of(model: nn.Module) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in tensors_of(model).items()}


def fill_whole(model: nn.Module, source: Source) -> None:
    given = source.shapes
    for name, tensor in tensors_of(model).items():
        if name in given:
            source.read(name, tensor, (0,) * tensor.ndim)
