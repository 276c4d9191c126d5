"""Point-to-point transfers between the ranks of a pipeline."""

from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from trainer.parallel.mesh import Meshes
from trainer.stages import Stages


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

    def __init__(self, stages: Stages, meshes: Meshes) -> None:
        self._group = meshes["pipeline"].group

    def send(self, tensor: Tensor, target: int) -> Transfer:
        return Transfer(tensor, dist.isend(tensor, group=self._group, group_dst=target))

    def receive(self, tensor: Tensor, source: int) -> Transfer:
        return Transfer(tensor, dist.irecv(tensor, group=self._group, group_src=source))
