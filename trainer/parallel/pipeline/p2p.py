"""Asynchronous sends and receives between neighbouring pipeline ranks."""

from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from meshmoe.trainer.parallel.mesh import Meshes


class P2PHandle(NamedTuple):
    """A send or receive in progress. It keeps its tensor alive."""

    tensor: Tensor
    work: dist.Work | None = None  # None if the tensor comes from a stage on the same rank

    def wait(self) -> Tensor:
        """Wait for the transfer and return its tensor. On a GPU, only the CUDA stream waits."""
        if self.work is not None:
            self.work.wait()
        return self.tensor


class P2PCommunicator:
    """Sends to and receives from peers, which are named by their rank on the pipeline axis.

    On GPUs each direction of each link has a separate process group: see `mesh.link_colour`.
    """

    def __init__(self, meshes: Meshes) -> None:
        self._meshes = meshes
        self._rank = meshes["pipeline"].rank
        self._global_ranks = meshes["pipeline"].members

    def send(self, tensor: Tensor, target: int) -> P2PHandle:
        """Start sending `tensor` to pipeline rank `target`."""
        group = self._meshes.link(self._rank, target)
        return P2PHandle(tensor, dist.isend(tensor, self._global_ranks[target], group))

    def receive(self, tensor: Tensor, source: int) -> P2PHandle:
        """Start receiving into `tensor` from pipeline rank `source`."""
        group = self._meshes.link(source, self._rank)
        return P2PHandle(tensor, dist.irecv(tensor, self._global_ranks[source], group))
