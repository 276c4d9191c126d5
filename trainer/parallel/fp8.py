"""Applies `model.fc_type=fp8` to a stage, with scales that follow the unsharded matrices."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from meshmoe.models.fp8 import Shard, use_fp8
from meshmoe.models.kernels.fp8.cast import Fp8Cast
from meshmoe.trainer.compat import lacks_fp8
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.parallel.mesh import Axis, Meshes
from meshmoe.trainer.parallel.placement import Placement


@dataclass(frozen=True, eq=False)
class _MaxOver:
    axis: Axis

    @torch.compiler.disable
    def __call__(self, amax: Tensor) -> Tensor:
        dist.all_reduce(amax, dist.ReduceOp.MAX, group=self.axis.group)
        return amax


def apply_fp8(
    model: nn.Module,
    names: list[str],
    config: RunConfig,
    meshes: Meshes,
    placements: Mapping[str, Placement],
) -> None:
    """Convert the named modules of a bound stage."""
    reducers = {axis: _MaxOver(meshes[axis]) for axis in ("tensor", "expert_tensor")}
    reducers["key_value"] = reducers["tensor"]  # replicas of a KV head change no maximum

    def shard_of(parameter: str, dim: int) -> Shard | None:
        placement = placements[parameter]
        if (axis := dict(placement.sharded_dims).get(len(placement.shape) + dim)) is None:
            return None
        offset = placement.layout.coordinate(axis, meshes.rank) * placement.module_shape[dim]
        return Shard(offset, placement.shape[dim], reducers[axis])

    cast = Fp8Cast(config.model.fp8.recipe == "blockwise", config.kernels.fp8)
    if not cast.is_emulated and (reason := lacks_fp8(meshes.device)):
        raise UserError(f"kernels.fp8={cast.kernel} {reason}. Use kernels.fp8=emulated.")
    use_fp8(model, names, cast, shard_of)
