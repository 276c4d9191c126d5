"""Degrees, divisibility and rank arithmetic."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from meshmoe.models.config import divisors
from meshmoe.trainer.errors import UserError, listed

ShardSize = int | Literal["auto", "node"]

_SHOWN_IF_USED = "pipeline", "ring", "ulysses", "tensor", "expert_tensor"


class Line(NamedTuple):
    """An axis: each of its groups is `size` ranks, `stride` apart."""

    size: int
    stride: int

    def coordinate(self, rank: int) -> int:
        return rank // self.stride % self.size

    def members(self, rank: int) -> list[int]:
        first = rank - self.coordinate(rank) * self.stride
        return list(range(first, first + self.size * self.stride, self.stride))


@dataclass(frozen=True)
class Layout:
    """How many ranks lie along each axis."""

    world_size: int = 1
    fsdp: int = 1
    expert: int = 1
    expert_fsdp: int = 1
    expert_tensor: int = 1
    tensor: int = 1
    ulysses: int = 1
    ring: int = 1
    pipeline: int = 1
    twins: int = 1  # tensor ranks that hold the same key-value head, where there are too few
    ranks_per_node: int | None = field(default=None, compare=False)

    @property
    def stage(self) -> int:
        """The ranks that hold the same layers."""
        return self.world_size // self.pipeline

    @functools.cached_property
    def views(self) -> dict[str, dict[str, int]]:
        """The same ranks three ways, outermost axis first, heaviest traffic innermost."""

        def view(rest: str, **inner: int) -> dict[str, int]:
            remaining = self.stage // math.prod(inner.values())
            return {"pipeline": self.pipeline, rest: remaining, **inner}

        experts = {name: getattr(self, name) for name in ("expert_fsdp", "expert", "expert_tensor")}
        return {
            "tokens": view("data", ring=self.ring, ulysses=self.ulysses, tensor=self.tensor),
            "dense": view("replicate", fsdp=self.fsdp, tensor=self.tensor),
            "experts": view("expert_replicate", **experts),
        }

    @property
    def shown_views(self) -> dict[str, dict[str, int]]:
        return {
            name: {axis: n for axis, n in view.items() if n > 1 or axis not in _SHOWN_IF_USED}
            for name, view in self.views.items()
        }

    @functools.cached_property
    def lines(self) -> dict[str, Line]:
        """The views' axes, and then some that join neighbouring ones or part one."""
        lines = {
            axis: Line(size, math.prod(list(view.values())[index + 1 :]))
            for view in self.views.values()
            for index, (axis, size) in enumerate(view.items())
        }
        one_copy = self.expert * self.expert_tensor
        return lines | {
            "stage": Line(self.stage, 1),
            "sequence": Line(self.ring * self.ulysses * self.tensor, 1),
            "dense_copies": Line(self.stage // self.tensor, self.tensor),
            "expert_copies": Line(self.stage // one_copy, one_copy),
            "key_value": Line(self.tensor // self.twins, self.twins),
            "twins": Line(self.twins, 1),
            "alone": Line(1, 1),
        }

    def size(self, axis: str) -> int:
        return self.lines[axis].size

    def coordinate(self, axis: str, rank: int) -> int:
        return self.lines[axis].coordinate(rank)

    def members(self, axis: str, rank: int) -> list[int]:
        """The ranks that differ from `rank` along this axis only, itself included."""
        return self.lines[axis].members(rank)

    def axes_across_nodes(self) -> list[str]:
        """Those with a group whose ranks are not all on one node."""
        node = self.ranks_per_node or self.world_size
        axes = dict.fromkeys(axis for view in self.views.values() for axis in view)
        return [a for a in axes if self.size(a) > 1 and node % math.prod(self.lines[a])]


class Sizes(NamedTuple):
    """As the user gives them."""

    data: int | None = None
    fsdp: ShardSize = "auto"
    expert: int = 1
    expert_fsdp: ShardSize = "auto"
    expert_tensor: int = 1
    tensor: int = 1
    ulysses: int = 1
    ring: int = 1
    pipeline: int = 1

    @property
    def length_multiple(self) -> int:
        """A ring rank holds two pieces of a sequence, which the inner axes cut again."""
        return self.ring * math.lcm(min(self.ring, 2), self.ulysses * self.tensor)


KEYS = {
    "fsdp": "parallel.fully_shard_parallel_size",
    "expert_fsdp": "parallel.expert_fully_shard_parallel_size",
    "ring": "parallel.ring_attention_size",
    **{
        axis: f"parallel.{axis}_parallel_size"
        for axis in ("data", "expert", "expert_tensor", "tensor", "ulysses", "pipeline")
    },
}


def fewest_ranks(sizes: Sizes) -> int:
    """The smallest world that the sizes divide. Sharding by `node` needs two nodes of two."""
    sequence = sizes.ring * sizes.ulysses * sizes.tensor
    if sizes.data is not None:
        return sizes.pipeline * sizes.data * sequence
    fsdp = sizes.fsdp if isinstance(sizes.fsdp, int) else {"auto": 1, "node": 4}[sizes.fsdp]
    expert_fsdp = sizes.expert_fsdp if isinstance(sizes.expert_fsdp, int) else 1
    experts = expert_fsdp * sizes.expert * sizes.expert_tensor
    return sizes.pipeline * math.lcm(sequence, fsdp * sizes.tensor, experts)


def _remaining(world_size: int, sizes: Sizes, *axes: str) -> int:
    """The ranks that are left when these axes have taken theirs, in turn."""
    left = world_size
    taken: list[str] = []
    for axis in axes:
        what = f"the world size, {world_size}"
        what = f"{left} ({what}, over {' and '.join(taken)})" if taken else what
        if taken and left % (size := getattr(sizes, axis)):
            enough = fewest_ranks(sizes._replace(data=None))
            raise UserError(
                f"{KEYS[axis]}={size} does not divide {what}.\nSet it to one of "
                f"{listed(divisors(left))}, or use a multiple of {enough} ranks."
            )
        require_divides(KEYS[axis], size := getattr(sizes, axis), what, left)
        left, taken = left // size, taken + [f"{KEYS[axis]}={size}"] * (size > 1)
    return left


def resolve_layout(world_size: int, ranks_per_node: int, sizes: Sizes) -> Layout:
    data = _remaining(world_size, sizes, "pipeline", "tensor", "ulysses", "ring")
    if sizes.data not in (None, data):
        raise UserError(
            f"{KEYS['data']}={sizes.data}, but the {world_size} ranks make it {data}: "
            "expert parallelism takes no ranks of its own. Leave it at auto."
        )
    stage = world_size // sizes.pipeline
    node = math.gcd(ranks_per_node, stage)
    if ranks_per_node == world_size and stage > 1:
        node = divisors(stage)[
            -2
        ]  # one machine stands for the fewest nodes that it can be cut into
    for axis, inner in (("fsdp", ["tensor"]), ("expert_fsdp", ["expert_tensor", "expert"])):
        rest, wish = _remaining(world_size, sizes, "pipeline", *inner), getattr(sizes, axis)
        on_a_node = node // math.gcd(node, stage // rest)
        sizes = sizes._replace(**{axis: {"auto": rest, "node": on_a_node}.get(wish, wish)})
        _remaining(world_size, sizes, "pipeline", *inner, axis)
    given = {axis: size for axis, size in sizes._asdict().items() if axis != "data"}
    return Layout(world_size, **given, ranks_per_node=ranks_per_node)


def resolve_micro_batch(global_batch: int, micro_batch: int | None, data: int) -> int:
    """Sequences in a micro-batch. Without a wish, a rank's whole share of the step."""
    require_multiple("train.global_batch_size", global_batch, data, f"{data} data-parallel ranks")
    share = global_batch // data
    what = f"a rank's {share} sequences (train.global_batch_size={global_batch} over {data} ranks)"
    require_divides("train.micro_batch_size", micro_batch or share, what, share)
    return micro_batch or share


def require_multiple(key: str, value: int, multiple: int, what: str) -> None:
    if value % multiple:
        below = value - value % multiple
        near = listed(size for size in (below, below + multiple) if size)
        raise UserError(
            f"{key}={value} does not divide over {what}. "
            f"Use a multiple of {multiple}, such as {near}."
        )


def require_divides(
    key: str, size: int, what: str, whole: int, fitting: Iterable[int] | None = None
) -> None:
    """`fitting` are the sizes to offer, where not all divisors would work."""
    if whole % size:
        below = whole - whole % size
        near = " or ".join(str(value) for value in (below, below + size) if value)
        raise UserError(
            f"{key}={size} does not divide {what}.\nSet it to one of "
            f"{listed(fitting or divisors(whole))}, or make {whole} a multiple of {size}: {near}."
        )
