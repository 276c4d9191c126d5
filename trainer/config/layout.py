"""Rank arithmetic: the size of each mesh axis, which ranks form its groups, and what must divide.

The same ranks are arranged in three ways, outermost axis first, so that the axes with the most
communication have neighbouring ranks:

    tokens    pipeline x data x ring x ulysses x tensor
    dense     pipeline x replicate x fsdp x tensor
    experts   pipeline x expert_replicate x expert_fsdp x expert x expert_tensor

Each view multiplies to the world size. So expert parallelism adds no ranks: it regroups those of
one pipeline stage. `resolve_layout` turns the `Sizes` that a user asks for into a `Layout`. What
does not divide is refused with the values that would, and never rounded.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from meshmoe.models.config import ModelConfig, divisors
from meshmoe.trainer.config.plans import EpPlanConfig
from meshmoe.trainer.errors import UserError, listed

ShardSize = int | Literal["auto", "node"]

# The config key that sets each axis.
KEYS = {
    "fsdp": "parallel.fully_shard_parallel_size",
    "expert_fsdp": "parallel.expert_fully_shard_parallel_size",
    "ring": "parallel.ring_attention_size",
    "data": "parallel.data_parallel_size",
    "expert": "parallel.expert_parallel_size",
    "expert_tensor": "parallel.expert_tensor_parallel_size",
    "tensor": "parallel.tensor_parallel_size",
    "ulysses": "parallel.ulysses_parallel_size",
    "pipeline": "parallel.pipeline_parallel_size",
}
_SHOWN_IF_USED = "pipeline", "ring", "ulysses", "tensor", "expert_tensor"


class AxisLayout(NamedTuple):
    """One mesh axis. Each of its process groups has `size` ranks, `stride` apart."""

    size: int
    stride: int

    def coordinate(self, rank: int) -> int:
        """Return a global rank's index within its group."""
        return rank // self.stride % self.size

    def members(self, rank: int) -> list[int]:
        """Return the global ranks of the group that `rank` is in."""
        first = rank - self.coordinate(rank) * self.stride
        return list(range(first, first + self.size * self.stride, self.stride))


@dataclass(frozen=True)
class Layout:
    """The resolved size of each axis. `data`, `replicate` and `expert_replicate` take the rest."""

    world_size: int = 1
    fsdp: int = 1
    expert: int = 1
    expert_fsdp: int = 1
    expert_tensor: int = 1
    tensor: int = 1
    ulysses: int = 1
    ring: int = 1
    pipeline: int = 1
    kv_replicas: int = 1  # tensor ranks that hold the same KV head, if they outnumber the KV heads
    ranks_per_node: int | None = field(default=None, compare=False)
    dispatch_node: int | None = None  # the ranks of a node, if the dispatcher is hierarchical

    @property
    def stage(self) -> int:
        """The number of ranks that hold the same layers."""
        return self.world_size // self.pipeline

    @functools.cached_property
    def views(self) -> dict[str, dict[str, int]]:
        """The size of each axis of the three views, outermost axis first."""

        def view(outer: str, **inner: int) -> dict[str, int]:
            remaining = self.stage // math.prod(inner.values())
            return {"pipeline": self.pipeline, outer: remaining, **inner}

        experts = {name: getattr(self, name) for name in ("expert_fsdp", "expert", "expert_tensor")}
        return {
            "tokens": view("data", ring=self.ring, ulysses=self.ulysses, tensor=self.tensor),
            "dense": view("replicate", fsdp=self.fsdp, tensor=self.tensor),
            "experts": view("expert_replicate", **experts),
        }

    @property
    def shown_views(self) -> dict[str, dict[str, int]]:
        """The views for printing, without the less common axes where they have size 1."""
        return {
            name: {axis: n for axis, n in view.items() if n > 1 or axis not in _SHOWN_IF_USED}
            for name, view in self.views.items()
        }

    @functools.cached_property
    def lines(self) -> dict[str, AxisLayout]:
        """Every axis by name: those of the views, and those that flatten or split them."""
        axes = {}
        for view in self.views.values():
            sizes = list(view.values())
            for index, (axis, size) in enumerate(view.items()):
                axes[axis] = AxisLayout(size, stride=math.prod(sizes[index + 1 :]))
        expert_ranks = self.expert * self.expert_tensor
        within = self.expert_ranks_within(self.dispatch_node or self.world_size)
        return axes | {
            # All ranks of a pipeline stage, and all ranks that split one sequence.
            "stage": AxisLayout(self.stage, 1),
            "sequence": AxisLayout(self.ring * self.ulysses * self.tensor, 1),
            # replicate x fsdp, and expert_replicate x expert_fsdp.
            "dense_copies": AxisLayout(self.stage // self.tensor, self.tensor),
            "expert_copies": AxisLayout(self.stage // expert_ranks, expert_ranks),
            # The expert axis, split into ranks on different nodes and ranks on the same.
            "expert_across": AxisLayout(self.expert // within, within * self.expert_tensor),
            "expert_within": AxisLayout(within, self.expert_tensor),
            # The tensor axis, split into ranks with different KV heads and ranks with the same.
            "key_value": AxisLayout(self.tensor // self.kv_replicas, self.kv_replicas),
            "kv_replicas": AxisLayout(self.kv_replicas, 1),
            # A group of one rank, for what is neither sharded nor reduced.
            "alone": AxisLayout(1, 1),
        }

    def expert_ranks_within(self, node: int) -> int:
        """Count the consecutive ranks of the expert axis that always share a node of this size."""
        if node % self.expert_tensor:
            return 1
        return math.gcd(self.expert, node // self.expert_tensor)

    @property
    def has_two_hops(self) -> bool:
        """Whether a hierarchical dispatch first crosses nodes, and then fans out inside them."""
        return 1 < self.expert_ranks_within(self.dispatch_node or self.world_size) < self.expert

    def size(self, axis: str) -> int:
        return self.lines[axis].size

    def coordinate(self, axis: str, rank: int) -> int:
        """Return a global rank's index along an axis."""
        return self.lines[axis].coordinate(rank)

    def members(self, axis: str, rank: int) -> list[int]:
        """Return the ranks that differ from `rank` along this axis only, itself included."""
        return self.lines[axis].members(rank)

    def axes_across_nodes(self) -> list[str]:
        """Return the axes that have a group whose ranks are not all on one node."""
        node = min(self.ranks_per_node or self.world_size, self.world_size)
        crossing = []
        for axis in dict.fromkeys(axis for view in self.views.values() for axis in view):
            size, stride = self.lines[axis]
            if size > 1 and node % (size * stride):
                crossing.append(axis)
        return crossing


class Sizes(NamedTuple):
    """The axis sizes that the user asks for, some of which may still be open."""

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
        """What the sequence length must be a multiple of.

        To balance causal attention, a ring rank holds two chunks of a sequence. The Ulysses and
        tensor axes then split its tokens again.
        """
        chunks = 2 if self.ring > 1 else 1
        return self.ring * math.lcm(chunks, self.ulysses * self.tensor)


def fewest_ranks(sizes: Sizes) -> int:
    """Return the smallest world size that the sizes divide."""
    sequence = sizes.ring * sizes.ulysses * sizes.tensor
    if sizes.data is not None:
        return sizes.pipeline * sizes.data * sequence
    # To be HSDP at all, sharding by `node` needs two nodes of two ranks.
    fsdp = sizes.fsdp if isinstance(sizes.fsdp, int) else {"auto": 1, "node": 4}[sizes.fsdp]
    expert_fsdp = sizes.expert_fsdp if isinstance(sizes.expert_fsdp, int) else 1
    experts = expert_fsdp * sizes.expert * sizes.expert_tensor
    return sizes.pipeline * math.lcm(sequence, fsdp * sizes.tensor, experts)


def resolve_layout(
    world_size: int, ranks_per_node: int, sizes: Sizes, other_ranks: int = 0
) -> Layout:
    """Check that the sizes divide the world, and resolve the FSDP axes' `auto` and `node`.

    `other_ranks` are those of the job that run another part of the model.
    """
    data = _divide_world(world_size, sizes, "pipeline", "tensor", "ulysses", "ring")
    if sizes.data not in (None, data):
        raise UserError(
            f"{KEYS['data']}={sizes.data}, but the {world_size} ranks make it {data}: "
            "expert parallelism takes no additional ranks. Leave it at auto."
        )
    stage = world_size // sizes.pipeline
    node = math.gcd(ranks_per_node, stage)
    if ranks_per_node == world_size + other_ranks and stage > 1:
        # To rehearse HSDP, a single machine stands for the fewest nodes that it divides into.
        node = divisors(stage)[-2]
    for axis, inner in (("fsdp", ["tensor"]), ("expert_fsdp", ["expert_tensor", "expert"])):
        remaining = _divide_world(world_size, sizes, "pipeline", *inner)
        size = getattr(sizes, axis)
        if size == "auto":
            size = remaining
        elif size == "node":
            inner_ranks = stage // remaining
            size = node // math.gcd(node, inner_ranks)
        sizes = sizes._replace(**{axis: size})
        _divide_world(world_size, sizes, "pipeline", *inner, axis)
    given = {axis: size for axis, size in sizes._asdict().items() if axis != "data"}
    return Layout(world_size, **given, ranks_per_node=ranks_per_node)


def _divide_world(world_size: int, sizes: Sizes, *axes: str) -> int:
    """Divide the world size by each of these axes in turn, and return the quotient."""
    remaining = world_size
    divided_by: list[str] = []
    for axis in axes:
        size = getattr(sizes, axis)
        if not divided_by:
            require_divides(KEYS[axis], size, f"the world size, {world_size}", remaining)
        elif remaining % size:
            enough = fewest_ranks(sizes._replace(data=None))
            raise UserError(
                f"{KEYS[axis]}={size} does not divide {remaining} (the world size, {world_size}, "
                f"over {' and '.join(divided_by)}).\nSet it to one of "
                f"{listed(divisors(remaining))}, or use a multiple of {enough} ranks."
            )
        remaining //= size
        if size > 1:
            divided_by.append(f"{KEYS[axis]}={size}")
    return remaining


def resolve_micro_batch(global_batch: int, micro_batch: int | None, data: int) -> int:
    """Check the micro-batch size, and return it. The default is a rank's full local batch."""
    require_multiple("train.global_batch_size", global_batch, data, f"{data} data-parallel ranks")
    local = global_batch // data
    what = f"a rank's {local} sequences (train.global_batch_size={global_batch} over {data} ranks)"
    require_divides("train.micro_batch_size", micro_batch or local, what, local)
    return micro_batch or local


def with_replicated_heads(layout: Layout, model: ModelConfig) -> Layout:
    """Set how many tensor ranks hold each KV head, where there are fewer of those than ranks."""
    kv_replicas = layout.tensor // math.gcd(layout.tensor, model.key_value_heads)
    return replace(layout, kv_replicas=kv_replicas)


def with_dispatch_nodes(layout: Layout, plan: EpPlanConfig) -> Layout:
    """Set the size of a node for the hierarchical dispatcher, if the plan has it."""
    if plan.dispatcher != "hierarchical":
        return layout
    if plan.ranks_per_node == "auto":
        return replace(layout, dispatch_node=layout.ranks_per_node)
    world = layout.world_size
    if plan.ranks_per_node < world:
        what = f"the world size, {world}"
        require_divides("ep_plan.ranks_per_node", plan.ranks_per_node, what, world)
    return replace(layout, dispatch_node=min(plan.ranks_per_node, world))


def require_recurrent_heads(model: ModelConfig, tensor: int, ulysses: int) -> None:
    """Refuse tensor and Ulysses sizes over which a recurrent mixer's heads cannot be sharded."""
    for mixer, shape in model.recurrent_shapes.items():
        heads, key = shape.key_heads, "num_groups" if mixer == "mamba" else "num_key_heads"
        what = f"model.{mixer}.{key}={heads}"
        require_divides(KEYS["tensor"], tensor, what, heads)
        if tensor > 1:
            what += f", over {KEYS['tensor']}={tensor}"
        require_divides(KEYS["ulysses"], ulysses, what, heads // tensor)


def require_heads(model: ModelConfig, tensor: int, ulysses: int) -> None:
    """Refuse tensor and Ulysses sizes over which the attention heads cannot be sharded."""
    heads, groups = model.num_attention_heads, model.key_value_heads
    if (others := model.full_attention.num_query_groups or groups) != groups:
        # A layout replicates all layers' KV heads alike, so two counts must both be sharded.
        what = f"both model.num_query_groups={groups} and that of model.full_attention, {others}"
        if groups % tensor or others % tensor:
            fitting = listed(divisors(math.gcd(groups, others)))
            raise UserError(
                f"{KEYS['tensor']}={tensor} does not divide {what}.\nSet it to one of {fitting}."
            )
    if _heads_divide(heads, groups, tensor, ulysses):
        return
    what = f"model.num_attention_heads={heads} and model.num_query_groups={groups}"
    if _heads_divide(heads, groups, tensor, 1):
        key, size, sizes = KEYS["ulysses"], ulysses, divisors(heads // tensor)
        if tensor > 1:
            what += f", over {KEYS['tensor']}={tensor}"
    else:
        key, size = KEYS["tensor"], tensor
        sizes = [n for n in divisors(heads) if _heads_divide(heads, groups, n, 1)]
    # Also suggest the nearest model that these sizes would shard.
    new_heads = heads + -heads % (tensor * ulysses)
    valid_groups = [n for n in divisors(new_heads) if _heads_divide(new_heads, n, tensor, ulysses)]
    new_groups = min(valid_groups, key=lambda n: abs(n - groups))
    raise UserError(
        f"{key}={size} does not divide the heads: {what}.\nSet it to one of {listed(sizes)}, or "
        f"use model.num_attention_heads={new_heads} model.num_query_groups={new_groups} "
        f"model.head_dim={model.head_size}."
    )


def _heads_divide(heads: int, kv_heads: int, tensor: int, ulysses: int) -> bool:
    # KV heads are sharded over the tensor axis, or replicated if it has more ranks than heads.
    kv_heads_fit = kv_heads % tensor == 0 or tensor % kv_heads == 0
    return heads % (tensor * ulysses) == 0 and heads % kv_heads == 0 and kv_heads_fit


def require_length(seq_length: int, sizes: Sizes) -> None:
    """Refuse a sequence length that the context and tensor axes cannot split evenly."""
    axes = [axis for axis in ("ring", "ulysses", "tensor") if getattr(sizes, axis) > 1]
    what = " and ".join(f"{KEYS[axis]}={getattr(sizes, axis)}" for axis in axes)
    if sizes.ring > 1:
        what += " (a ring rank holds two chunks)"
    require_multiple("train.seq_length", seq_length, sizes.length_multiple, what)


def require_multiple(key: str, value: int, multiple: int, what: str) -> None:
    """Refuse a `key` whose value is not a multiple of `multiple`, which `what` describes."""
    if value % multiple:
        raise UserError(
            f"{key}={value} does not divide over {what}. "
            f"Use a multiple of {multiple}, such as {listed(nearest_multiples(value, multiple))}."
        )


def require_divides(
    key: str, size: int, what: str, total: int, fitting: Iterable[int] | None = None
) -> None:
    """Refuse a `key` whose `size` does not divide `total`, which `what` describes.

    `fitting` are the sizes to suggest, where not every divisor would work.
    """
    if total % size:
        near = " or ".join(map(str, nearest_multiples(total, size)))
        raise UserError(
            f"{key}={size} does not divide {what}.\nSet it to one of "
            f"{listed(fitting or divisors(total))}, or make {total} a multiple of {size}: {near}."
        )


def nearest_multiples(value: int, multiple: int) -> list[int]:
    """Return the positive multiples of `multiple` on either side of `value`."""
    below = value - value % multiple
    return [n for n in (below, below + multiple) if n > 0]
