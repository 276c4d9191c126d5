"""The layout's views as device meshes, built once."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainer import compat
from trainer.layout import Layout


@dataclass(frozen=True)
class Axis:
    """One axis, as this rank sees it."""

    rank: int
    size: int
    group: dist.ProcessGroup


class Meshes:
    """Building this is a collective. Reading it never is."""

    def __init__(
        self, layout: Layout, device: torch.device, timeout_seconds: float, balance_ranks: int = 1
    ) -> None:
        self.layout, self.device, self.rank = layout, device, dist.get_rank()
        self._axes: dict[str, Axis] = {}
        views = {name: self._build(axes) for name, axes in layout.views.items()}
        experts = views["experts"]
        self.dense = views["dense"]
        self.expert = experts["expert"]
        self.sharded_experts = experts["expert_replicate", "expert_fsdp"]
        self.whole_experts = self.sharded_experts
        if layout.expert_fsdp > 1:
            # For experts that the plan keeps off the expert_fsdp axis: all the rest are replicas.
            copies = layout.world_size // layout.expert
            view = self._build({"whole_replicate": copies, "whole_fsdp": 1, "whole": layout.expert})
            self.expert_of_whole = view["whole"]
            self.whole_experts = view["whole_replicate", "whole_fsdp"]
        else:
            self.expert_of_whole = self.expert
        if balance_ranks > 1:
            self._build({"pools": layout.world_size // balance_ranks, "balance": balance_ranks})
        for group in self.groups():
            compat.set_timeout(group, timedelta(seconds=timeout_seconds))

    def _build(self, axes: dict[str, int]) -> DeviceMesh:
        mesh = init_device_mesh(self.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
        for name, size in axes.items():
            self._axes[name] = Axis(mesh.get_local_rank(name), size, mesh.get_group(name))
        return mesh

    def __getitem__(self, axis: str) -> Axis:
        return self._axes[axis]

    def groups(self) -> set[dist.ProcessGroup]:
        assert dist.group.WORLD is not None
        return {dist.group.WORLD, *(axis.group for axis in self._axes.values())}
