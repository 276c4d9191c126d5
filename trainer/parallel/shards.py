"""Which part of each parameter this rank holds."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshmoe.models.layers.parameters import ParameterSpec
from meshmoe.trainer.errors import unused_parameter
from meshmoe.trainer.parallel.placement import Placement


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory, outside autograd."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


@dataclass(frozen=True)
class ParameterShard:
    """Its `weight` and `grad` leave the vocabulary's padding out, so only the model sees that."""

    name: str
    spec: ParameterSpec
    parameter: nn.Parameter
    placement: Placement
    offsets: tuple[int, ...]  # where this rank's part starts in the whole
    rows: int
    replica: int  # this rank's number among those that hold the same part
    replicas: int

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole tensor."""
        return self.placement.shape

    @property
    def counted(self) -> bool:
        return self.replica == 0

    @property
    def weight(self) -> Tensor:
        return local(self.parameter)[: self.rows]

    @property
    def grad(self) -> Tensor:
        if self.parameter.grad is None:
            raise unused_parameter(self.name)
        return local(self.parameter.grad)[: self.rows]

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that has the whole parameter's shape."""
        box = zip(self.offsets, self.weight.shape, strict=True)
        return whole[tuple(slice(start, start + size) for start, size in box)]
