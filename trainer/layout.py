"""Degrees, divisibility and rank arithmetic."""

import math
from dataclasses import dataclass
from typing import Literal

from models.config import divisors
from trainer.errors import UserError, listed

ShardSize = int | Literal["auto", "node"]


@dataclass(frozen=True)
class Layout:
    """How many ranks lie along each axis."""

    world_size: int = 1
    fsdp: int = 1
    expert: int = 1
    expert_fsdp: int = 1

    @property
    def views(self) -> dict[str, dict[str, int]]:
        """The same ranks three ways, outermost axis first, heaviest traffic innermost."""
        world = self.world_size
        return {
            "tokens": {"data": world},
            "dense": {"replicate": world // self.fsdp, "fsdp": self.fsdp},
            "experts": {
                "expert_replicate": world // (self.expert * self.expert_fsdp),
                "expert_fsdp": self.expert_fsdp,
                "expert": self.expert,
            },
        }

    def size(self, axis: str) -> int:
        return self._size_and_stride(axis)[0]

    def coordinate(self, axis: str, rank: int) -> int:
        size, stride = self._size_and_stride(axis)
        return rank // stride % size

    def members(self, axis: str, rank: int) -> list[int]:
        """The ranks that differ from `rank` along this axis only, itself included."""
        size, stride = self._size_and_stride(axis)
        first = rank - self.coordinate(axis, rank) * stride
        return list(range(first, first + size * stride, stride))

    def _size_and_stride(self, axis: str) -> tuple[int, int]:
        view = next(view for view in self.views.values() if axis in view)
        return view[axis], math.prod(list(view.values())[list(view).index(axis) + 1 :])


def fewest_ranks(*, data: int | None, fsdp: ShardSize, expert: int, expert_fsdp: ShardSize) -> int:
    """The smallest world that the sizes divide. Sharding by `node` needs two nodes of two."""
    if data is not None:
        return data
    experts = expert * (expert_fsdp if isinstance(expert_fsdp, int) else 1)
    return math.lcm(experts, fsdp if isinstance(fsdp, int) else {"auto": 1, "node": 4}[fsdp])


def resolve_layout(
    world_size: int,
    ranks_per_node: int,
    *,
    data: int | None,
    fsdp: ShardSize,
    expert: int,
    expert_fsdp: ShardSize,
) -> Layout:
    world = f"the world size, {world_size}"
    if data not in (None, world_size):
        raise UserError(
            f"parallel.data_parallel_size={data}, but the {world_size} ranks make it {world_size}: "
            "expert parallelism takes no ranks of its own. Leave it at auto."
        )
    node = ranks_per_node
    if node == world_size > 1:  # one machine stands for the fewest nodes that it can be cut into
        node = divisors(world_size)[-2]
    if not isinstance(fsdp, int):
        fsdp = world_size if fsdp == "auto" else node
    require_divides("parallel.fully_shard_parallel_size", fsdp, world, world_size)
    require_divides("parallel.expert_parallel_size", expert, world, world_size)
    rest = world_size // expert
    if not isinstance(expert_fsdp, int):
        expert_fsdp = rest if expert_fsdp == "auto" else math.lcm(node, expert) // expert
    what = f"{rest} (the world size, {world_size}, over parallel.expert_parallel_size={expert})"
    require_divides("parallel.expert_fully_shard_parallel_size", expert_fsdp, what, rest)
    return Layout(world_size, fsdp, expert, expert_fsdp)


def resolve_micro_batch(global_batch: int, micro_batch: int | None, data: int) -> int:
    """Sequences in a micro-batch. Without a wish, a rank's whole share of the step."""
    if global_batch % data:
        below = global_batch - global_batch % data
        near = listed(size for size in (below, below + data) if size)
        raise UserError(
            f"train.global_batch_size={global_batch} does not divide over {data} data-parallel "
            f"ranks. Use a multiple of {data}, such as {near}."
        )
    share = global_batch // data
    what = f"a rank's {share} sequences (train.global_batch_size={global_batch} over {data} ranks)"
    require_divides("train.micro_batch_size", micro_batch or share, what, share)
    return micro_batch or share


def require_divides(key: str, size: int, what: str, whole: int) -> None:
    if whole % size:
        raise UserError(
            f"{key}={size} does not divide {what}.\n"
            f"Set it to one of {listed(divisors(whole))}, or make {whole} a multiple of {size}."
        )
