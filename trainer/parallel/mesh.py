"""Creates the process groups for the axes of a layout.

`Layout` does the rank arithmetic without torch. `Meshes` turns it into process groups once, at
start-up, and is then passed to whatever communicates. It plays the part of Megatron's
`parallel_state` or torchtitan's `ParallelDims`:

    tensor = meshes["tensor"]
    dist.all_reduce(x, group=tensor.group)

An axis of size 1 has a group like any other, so one process runs the same code as a thousand.
"""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshmoe.trainer import compat
from meshmoe.trainer.config.layout import AxisLayout, Layout

# Axes with the same ranks share a process group, except that these never share one with an axis
# that carries activations. A group runs its collectives in order, so an FSDP prefetch would delay
# the activations behind it.
_WEIGHT_AXES = (
    "replicate",
    "fsdp",
    "expert_replicate",
    "expert_fsdp",
    "dense_copies",
    "expert_copies",
)
# With overlapped micro-batches, the dispatcher's axes also get separate groups. Otherwise one
# pass's tensor or Ulysses collectives would queue behind the other's all_to_all.
_DISPATCH_AXES = "expert", "expert_across", "expert_within"


@dataclass(frozen=True)
class Axis:
    """This rank's process group along one axis of the mesh, and its rank within that group."""

    rank: int
    size: int
    group: dist.ProcessGroup

    @property
    def members(self) -> list[int]:
        """The global ranks of the group, in the order of the axis."""
        return dist.get_process_group_ranks(self.group)


class Meshes:
    """Holds an `Axis` for every name in `Layout.lines`, and the pipeline's point-to-point groups.

    There is one more axis, "balance": the `balance_ranks` consecutive ranks that pool their
    statistics for the load-balancing loss. The constructor is a collective of all ranks.

    The layout may cover only some of them, from `first_rank` on. Any other rank has the coordinates
    of the first, and on every axis a group with only itself in it, which is `alone` if given.
    """

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        timeout_seconds: float | None,
        balance_ranks: int = 1,
        *,
        overlaps: bool = False,
        first_rank: int = 0,
        alone: dist.ProcessGroup | None = None,
    ) -> None:
        self.layout, self.device, self._timeout = layout, device, timeout_seconds
        self.global_rank, self._first_rank = dist.get_rank(), first_rank
        self.is_member = 0 <= self.global_rank - first_rank < layout.world_size
        self.rank = self.global_rank - first_rank if self.is_member else 0
        assert dist.group.WORLD is not None
        # A group is identified by its ranks and by what it carries.
        carries = dict.fromkeys(_WEIGHT_AXES, "weights")
        carries |= dict.fromkeys(_DISPATCH_AXES if overlaps else (), "rows")
        world_size, single = dist.get_world_size(), (AxisLayout(1, 1), "")
        groups = {(AxisLayout(world_size, 1), ""): dist.group.WORLD}
        if world_size > 1:
            groups[single] = alone or _new_group_along(single[0], range(world_size))
        self._axes: dict[str, Axis] = {}
        for name, line in (layout.lines | {"balance": AxisLayout(balance_ranks, 1)}).items():
            key = (line, carries.get(name, "")) if line.size > 1 else single
            if key not in groups:
                group = _new_group_along(line, range(first_rank, first_rank + layout.world_size))
                groups[key] = group if self.is_member else groups[single]
            self._axes[name] = Axis(line.coordinate(self.rank), line.size, groups[key])

        # gloo does not serialise sends and receives, so on a CPU the pipeline's group is enough.
        colours = [] if device.type == "cpu" else link_colours(layout.pipeline)
        self._p2p_groups = {colour: self.new_world_group() for colour in colours}
        for group in groups.values():
            self._set_timeout(group)

    def _set_timeout(self, group: dist.ProcessGroup) -> None:
        if self._timeout is not None:
            compat.set_timeout(group, timedelta(seconds=self._timeout))

    def new_world_group(self) -> dist.ProcessGroup:
        """Create another group of all ranks. This is a collective."""
        self._set_timeout(group := dist.new_group())
        return group

    def of_part(self, layout: Layout, first_rank: int) -> "Meshes":
        """Create the meshes of another part of the model. This is a collective."""
        alone = self["alone"].group
        return Meshes(layout, self.device, self._timeout, first_rank=first_rank, alone=alone)

    def __getitem__(self, axis: str) -> Axis:
        return self._axes[axis]

    def link(self, source: int, target: int) -> dist.ProcessGroup:
        """Return the group for sends from pipeline rank `source` to its neighbour `target`."""
        if not self._p2p_groups:
            return self["pipeline"].group
        return self._p2p_groups[link_colour(source, target, self.layout.pipeline)]

    def fsdp_device_mesh(self, replicate: str, shard: str) -> DeviceMesh:
        """Return the `DeviceMesh` for `fully_shard` over these two axes: 1-D, or 2-D for HSDP."""
        if self[replicate].size == 1:  # a 2-D mesh would cost an all-reduce over one rank
            return DeviceMesh.from_group(
                self[shard].group, self.device.type, mesh_dim_names=(shard,)
            )
        groups = [self[replicate].group, self[shard].group]
        firsts = self.layout.members(replicate, self.rank)
        ranks = self._first_rank + torch.tensor([self.layout.members(shard, n) for n in firsts])
        return DeviceMesh.from_group(
            groups, self.device.type, ranks, mesh_dim_names=(replicate, shard)
        )


def _new_group_along(line: AxisLayout, ranks: range) -> dist.ProcessGroup:
    """Create all the groups along one axis, and return the one that this rank is in."""
    firsts = (index for index in range(len(ranks)) if line.coordinate(index) == 0)
    members = [[ranks[index] for index in line.members(first)] for first in firsts]
    group, _ = dist.new_subgroups_by_enumeration(members)
    return group


def link_colour(source: int, target: int, ranks: int) -> tuple[int, bool]:
    """Colour a directed link between neighbouring pipeline ranks, so that a rank's links differ.

    NCCL runs a group's sends and receives in order on one CUDA stream, so a receive that is waiting
    for its data would block the sends behind it. Each colour therefore gets a separate group. These
    groups span the world, because creating one for each pair of ranks would take minutes on a large
    cluster.

    The colour is an edge colouring of the ring of ranks, together with the link's direction.
    """
    is_forward = target == (source + 1) % ranks
    edge = source if is_forward else target
    if ranks % 2 == 1 and edge == ranks - 1:  # a ring of odd length needs a third colour
        return 2, is_forward
    return edge % 2, is_forward


def link_colours(ranks: int) -> list[tuple[int, bool]]:
    """Return the colours that a pipeline of this size uses, in the same order on every rank."""
    links = ((rank, (rank + step) % ranks) for rank in range(ranks) for step in (1, -1))
    return sorted(
        {link_colour(source, target, ranks) for source, target in links if source != target}
    )
