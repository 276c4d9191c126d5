"""Point-to-point transfers between the ranks of a pipeline."""

from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from meshmoe.trainer.parallel.mesh import Meshes


class Transfer(NamedTuple):
    """Keeps its tensor alive while that is being sent or received."""

    tensor: Tensor
    work: dist.Work | None = None  # None: it comes from a stage on this rank

    def wait(self) -> Tensor:
        """On a GPU only the current stream waits."""
        if self.work is not None:
            self.work.wait()
        return self.tensor


class Links:
    """Peers are named by their place on the pipeline axis."""

    def __init__(self, meshes: Meshes) -> None:
        axis = meshes["pipeline"]
        self._meshes, self._place, self._ranks = meshes, axis.rank, axis.members

    def send(self, tensor: Tensor, target: int) -> Transfer:
        group = self._meshes.link(self._place, target)
        return Transfer(tensor, dist.isend(tensor, self._ranks[target], group))

    def receive(self, tensor: Tensor, source: int) -> Transfer:
        group = self._meshes.link(source, self._place)
        return Transfer(tensor, dist.irecv(tensor, self._ranks[source], group))
