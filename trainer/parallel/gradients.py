"""All-reduces the gradients that FSDP leaves partial."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.placement import ParameterShard


def all_reduce_remaining(
    shards: Iterable[ParameterShard], meshes: Meshes, dtype: torch.dtype
) -> None:
    """Sum what FSDP has not: weights outside it, then those that tensor ranks replicate."""
    over_data: dict[str, list[Tensor]] = {}
    over_tensor: dict[str, list[Tensor]] = {}
    for shard in shards:
        if not (shard.rows and shard.parameter.requires_grad):
            continue
        axis = shard.placement.replicated_over
        if meshes[axis].size > 1 and not isinstance(shard.parameter, DTensor):
            over_data.setdefault(axis, []).append(shard.grad)
        axis = shard.placement.tensor_replicated_over
        if meshes[axis].size > 1:
            over_tensor.setdefault(axis, []).append(shard.grad)
    for by_axis in (over_data, over_tensor):
        for axis in sorted(by_axis):  # the same order on every rank
            parts = [grad.flatten().to(meshes.device, dtype) for grad in by_axis[axis]]
            bucket = torch.cat(parts)
            dist.all_reduce(bucket, group=meshes[axis].group)
            totals = bucket.split([len(part) for part in parts])
            for grad, total in zip(by_axis[axis], totals, strict=True):
                grad.copy_(total.view_as(grad))
