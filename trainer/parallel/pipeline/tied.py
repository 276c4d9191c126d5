"""An embedding that the last pipeline stage needs too, for a tied head or for the MTP layers.

The first stage has the parameter, and the last a copy. Only the parameter is clipped, updated and
saved. The copy sends its gradient back, and receives the weights before each use, so the two cannot
drift apart.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from meshmoe.models.decoder import EMBEDDING
from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.pipeline.stage import Stage
from meshmoe.trainer.parallel.placement import ParameterShard

_NAME = f"{EMBEDDING}.weight"


class TiedEmbedding:
    """Keeps the last stage's copy in step. On ranks with neither stage it does nothing."""

    def __init__(self, stages: Sequence[Stage], plan: Stages, meshes: Meshes) -> None:
        def held(end: int) -> ParameterShard | None:
            shards = (shard for stage in stages if stage.index == end for shard in stage.shards)
            return next((shard for shard in shards if shard.name == _NAME), None)

        last = len(plan.layer_counts) - 1
        self._parameter, self.copy = held(0), held(last)
        self._ranks, self._meshes = (plan.rank_of(0), plan.rank_of(last)), meshes

    def share_weights(self) -> None:
        """Overwrite the copy with the parameter."""
        source, target = (end.weight if end else None for end in (self._parameter, self.copy))
        self._transfer(source, target, self._ranks, Tensor.copy_)

    def sum_gradients(self) -> None:
        """Add the copy's gradient to the parameter's."""
        ends = self.copy, self._parameter
        source, target = (end.grad if end and end.parameter.requires_grad else None for end in ends)
        self._transfer(source, target, self._ranks[::-1], Tensor.add_)

    def _transfer(
        self,
        source: Tensor | None,
        target: Tensor | None,
        ranks: tuple[int, int],
        apply: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        """Apply `source` to `target`, across ranks if need be. Both have the same rows, or none."""
        group, device = self._meshes["pipeline"].group, self._meshes.device
        if source is not None and target is not None:
            apply(target, source)
        elif source is not None and source.numel():
            dist.send(source.to(device), group=group, group_dst=ranks[1])
        elif target is not None and target.numel():
            received = torch.empty_like(target, device=device)
            dist.recv(received, group=group, group_src=ranks[0])
            apply(target, received.to(target.device))
