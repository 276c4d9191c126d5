"""A tied embedding under a pipeline: the first stage's is the parameter, and the last has a copy.

Only the parameter is clipped, updated and saved. The copy hands over its gradient, and is given the
weights before each use, so the two cannot drift apart.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.pipeline.stage import Stage
from meshmoe.trainer.parallel.shards import ParameterShard

_NAME = "embed.weight"


class TiedEmbedding:
    def __init__(self, stages: Sequence[Stage], plan: Stages, meshes: Meshes) -> None:
        def held(end: int) -> ParameterShard | None:
            shards = (shard for stage in stages if stage.index == end for shard in stage.shards)
            return next((shard for shard in shards if shard.name == _NAME), None)

        last = len(plan.layer_counts) - 1
        self._parameter, self.copy = held(0), held(last)
        self._homes, self._meshes = (plan.home(0), plan.home(last)), meshes

    def share_weights(self) -> None:
        source, target = (one.weight if one else None for one in (self._parameter, self.copy))
        self._carry(source, target, self._homes, Tensor.copy_)

    def sum_gradients(self) -> None:
        ends = self.copy, self._parameter
        source, target = (one.grad if one and one.parameter.requires_grad else None for one in ends)
        self._carry(source, target, self._homes[::-1], Tensor.add_)

    def _carry(
        self,
        source: Tensor | None,
        target: Tensor | None,
        homes: tuple[int, int],
        take: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        """Both ends hold the same rows, which may be none."""
        group, device = self._meshes["pipeline"].group, self._meshes.device
        if source is not None and target is not None:
            take(target, source)
        elif source is not None and source.numel():
            dist.send(source.to(device), group=group, group_dst=homes[1])
        elif target is not None and target.numel():
            arrived = torch.empty_like(target, device=device)
            dist.recv(arrived, group=group, group_src=homes[0])
            take(target, arrived.to(target.device))
