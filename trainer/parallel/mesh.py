"""The layout's axes as process groups, built once."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshmoe.trainer import compat
from meshmoe.trainer.config.layout import Layout, Line

# These share no group with the axes that carry tokens: on one, a prefetch would hold tokens up.
_FOR_WEIGHTS = (
    "replicate",
    "fsdp",
    "expert_replicate",
    "expert_fsdp",
    "dense_copies",
    "expert_copies",
)


@dataclass(frozen=True)
class Axis:
    """One axis, as this rank sees it."""

    rank: int
    size: int
    group: dist.ProcessGroup

    @property
    def members(self) -> list[int]:
        """Their ranks in the world, in the order of the axis."""
        return dist.get_process_group_ranks(self.group)


def link_colour(source: int, target: int, ranks: int) -> tuple[int, bool]:
    """Colour the directed links of a ring of pipeline ranks, so that no rank has two of a colour.

    NCCL runs a group's transfers in order on one stream, so a receive that waits for its data would
    hold up the sends behind it. Each colour gets a group. Those span the world, as making one for
    each pair of ranks would take minutes on a large cluster.
    """
    forward = target == (source + 1) % ranks
    edge = source if forward else target
    closes_an_odd_ring = ranks % 2 == 1 and edge == ranks - 1
    return 2 if closes_an_odd_ring else edge % 2, forward


def link_colours(ranks: int) -> list[tuple[int, bool]]:
    links = ((rank, (rank + step) % ranks) for rank in range(ranks) for step in (1, -1))
    return sorted(
        {link_colour(source, target, ranks) for source, target in links if source != target}
    )


class Meshes:
    """Has an `Axis` for each of `Layout.lines`. Building it is a collective, and reading never."""

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        timeout_seconds: float | None,
        balance_ranks: int = 1,
    ) -> None:
        self.layout, self.device, self.rank = layout, device, dist.get_rank()
        assert dist.group.WORLD is not None
        groups = {(Line(layout.world_size, 1), False): dist.group.WORLD}
        self._axes: dict[str, Axis] = {}
        for name, line in (layout.lines | {"balance": Line(balance_ranks, 1)}).items():
            key = (line, name in _FOR_WEIGHTS) if line.size > 1 else (Line(1, 1), False)
            if key not in groups:
                firsts = (rank for rank in range(layout.world_size) if not line.coordinate(rank))
                members = [line.members(first) for first in firsts]
                groups[key], _ = dist.new_subgroups_by_enumeration(members)
            self._axes[name] = Axis(line.coordinate(self.rank), line.size, groups[key])
        # gloo's transfers never wait for each other, so on a CPU the pipeline's group serves.
        colours = [] if device.type == "cpu" else link_colours(layout.pipeline)
        self._links = {colour: dist.new_group() for colour in colours}
        if timeout_seconds is not None:
            for group in (*groups.values(), *self._links.values()):
                compat.set_timeout(group, timedelta(seconds=timeout_seconds))

    def __getitem__(self, axis: str) -> Axis:
        return self._axes[axis]

    def link(self, source: int, target: int) -> dist.ProcessGroup:
        """The group for transfers from one pipeline rank to a neighbour."""
        if not self._links:
            return self["pipeline"].group
        return self._links[link_colour(source, target, self.layout.pipeline)]

    def for_fsdp(self, replicate: str, shard: str) -> DeviceMesh:
        """With no replicas, their axis is left out: it would cost an all-reduce of one rank."""
        names = (replicate, shard) if self[replicate].size > 1 else (shard,)
        groups = [self[name].group for name in names]
        ranks = torch.tensor([self.layout.members(shard, rank) for rank in self[replicate].members])
        if len(names) == 1:
            return DeviceMesh.from_group(groups[0], self.device.type, mesh_dim_names=names)
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=names)
