"""The interface through which a model reads trained weights, one slice at a time.

A rank asks only for the slices that it holds, so no rank needs memory for an unsharded model.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor, nn

from meshmoe.models.layers.module import ParameterSpec
from meshmoe.models.layers.parameters import parameter_specs, saved_buffers
from meshmoe.trainer.checkpoint.format import MODEL
from meshmoe.trainer.checkpoint.reading import Checkpoint
from meshmoe.trainer.checkpoint.storage import TensorSlice, load_slices

Shape = tuple[int, ...]


class WeightSource(Protocol):
    """Trained weights, under our tensor names."""

    @property
    def shapes(self) -> Mapping[str, Shape]:
        """The global shape of each tensor that the source provides."""

    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        """Fill `target` with the slice of a tensor that starts at `offsets`, and read no more."""


@dataclass(frozen=True)
class CheckpointSource:
    """The weights in one of our checkpoints."""

    checkpoint: Checkpoint
    prefix: str = MODEL  # or that of DPO's reference

    @property
    def shapes(self) -> Mapping[str, Shape]:
        return self.checkpoint.shapes(self.prefix)

    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        record = self.checkpoint.tensors[self.prefix + name]
        wanted = TensorSlice(target, offsets, record.shape, record.axes)
        load_slices(self.checkpoint, {self.prefix + name: wanted})


def saved_shapes(model: nn.Module) -> dict[str, Shape]:
    """Return the shape of each parameter and buffer that a checkpoint of `model` holds."""
    return {name: tuple(tensor.shape) for name, tensor in _saved_tensors(model).items()}


def load_unsharded(model: nn.Module, source: WeightSource) -> None:
    """Fill an unsharded model from `source`. Tensors that the source lacks keep their values."""
    available, specs = source.shapes, parameter_specs(model)
    for name, tensor in _saved_tensors(model).items():
        if name in available:
            load_shard(source, name, specs.get(name), tensor, (0,) * tensor.ndim)


def load_shard(
    source: WeightSource, name: str, spec: ParameterSpec | None, target: Tensor, offsets: Shape
) -> None:
    """Fill a shard of a parameter or a buffer, and quantise it if it is stored in NF4."""
    if spec is not None and spec.nf4 is not None:
        spec.nf4.fill(target, offsets, partial(source.read, name))
    else:
        source.read(name, target, offsets)


def _saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    tensors = {name: weight.detach() for name, weight in model.named_parameters()}
    for name, buffer in saved_buffers(model).items():
        tensors[name] = buffer if buffer.ndim else buffer.view(1)  # a scalar is saved as [1]
    return tensors
