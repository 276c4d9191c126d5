"""Which part of each parameter this rank holds."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from models.parameters import ParameterSpec, parameter_specs
from trainer.parallel.mesh import Meshes
from trainer.parallel.plans import Selection


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory, outside autograd."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


@dataclass(frozen=True)
class ParameterShard:
    name: str
    spec: ParameterSpec
    parameter: nn.Parameter  # has the whole tensor's shape
    cuts: tuple[str, ...]  # the mesh axes over which its first dimension is cut, in order
    offsets: tuple[int, ...]  # where this rank's part starts in the whole
    replica: int  # this rank's number among those that hold the same part
    replicas: int

    @property
    def counted(self) -> bool:
        return self.replica == 0

    @property
    def weight(self) -> Tensor:
        return local(self.parameter)

    @property
    def grad(self) -> Tensor:
        assert self.parameter.grad is not None, f"{self.name} has no gradient"
        return local(self.parameter.grad)

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that has the whole parameter's shape."""
        box = zip(self.offsets, self.weight.shape, strict=True)
        return whole[tuple(slice(start, start + size) for start, size in box)]


def locate_shards(model: nn.Module, meshes: Meshes, selection: Selection) -> list[ParameterShard]:
    specs, shards = parameter_specs(model), []
    for name, parameter in model.named_parameters():
        cuts = selection.cuts(name)
        copy = {
            ("expert", "expert_fsdp"): meshes["expert_replicate"].rank,
            ("expert",): meshes.rank // meshes["expert"].size,
            (): meshes.rank,
            ("fsdp",): meshes["replicate"].rank,
        }[cuts]
        start, rows = 0, len(parameter)
        for axis in (meshes[cut] for cut in cuts):  # as torch.chunk cuts: the last may be short
            chunk = -(-rows // axis.size)
            skipped = min(rows, axis.rank * chunk)
            start, rows = start + skipped, min(chunk, rows - skipped)
        assert len(local(parameter)) == rows, f"{name} is not cut as expected"
        offsets = (start, *[0] * (parameter.ndim - 1))
        copies = meshes.layout.world_size // math.prod(meshes[cut].size for cut in cuts)
        shards.append(ParameterShard(name, specs[name], parameter, cuts, offsets, copy, copies))
    return shards
