"""Cuts a tensor into tensor-parallel and ZeRO shards, and joins them again.

This module is public. It is pure: no process group, no files. See docs/shards.md.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

__all__ = ["Place", "Shard", "ShardError", "Sharding", "ZeroCut", "merge_param", "unmerge_param"]

_MOST_NAMED = 4


class ShardError(ValueError):
    """Metadata that makes no sense, or shards that do not make one tensor."""


def _require(holds: object, message: str) -> None:
    if not holds:
        raise ShardError(message)


def _settle(owner: object, least: int | None, *names: str, many: bool = False) -> None:
    """Check integer fields. Lists, as JSON gives them, become tuples."""
    for name in names:
        given = getattr(owner, name)
        values = given if many else [given]
        fits = isinstance(values, list | tuple) and all(
            type(value) is int and (least is None or value >= least) for value in values
        )
        what = ("a list of integers" if many else "an integer") + f" ≥ {least}" * (
            least is not None
        )
        _require(fits, f"{name} must be {what}, not {given!r}")
        if many:
            object.__setattr__(owner, name, tuple(values))


@dataclass(frozen=True)
class ZeroCut:
    """One tensor-parallel part, flattened and sliced over consecutive data ranks."""

    offsets: Sequence[int]
    """Where each slice starts, from 0. The last runs to the end."""
    first_rank: int
    """The data rank with the first slice. Those before it, and after the last, hold nothing."""
    numel: int
    """Elements in the part."""
    shape: Sequence[int]
    """The part's shape before it was flattened."""

    def __post_init__(self) -> None:
        _settle(self, 0, "first_rank", "numel")
        _settle(self, 0, "offsets", "shape", many=True)
        _require(
            math.prod(self.shape) == self.numel,
            f"the ZeRO cut has {self.numel} elements, and its shape {self.shape} does not",
        )
        rising = all(a <= b for a, b in itertools.pairwise([*self.offsets, self.numel]))
        _require(
            self.offsets[:1] == (0,) and rising,
            f"ZeRO offsets must rise from 0 to at most {self.numel}, and are {self.offsets}",
        )

    @classmethod
    def even(cls, shape: Sequence[int], ranks: int) -> "ZeroCut":
        """Slices of equal length, as `torch.chunk` makes: the last ones may be short or empty."""
        _require(ranks >= 1, f"a ZeRO cut needs a rank, and has {ranks}")
        numel = math.prod(shape)
        return cls(tuple(range(0, max(1, numel), max(1, -(-numel // ranks)))), 0, numel, (*shape,))

    def span(self, data_rank: int) -> slice:
        """The elements of the flattened part that this rank holds."""
        index, edges = data_rank - self.first_rank, [*self.offsets, self.numel]
        return slice(*edges[index : index + 2]) if 0 <= index < len(self.offsets) else slice(0, 0)


@dataclass(frozen=True)
class Sharding:
    """How one tensor lies over `data_size` x `tensor_size` ranks."""

    data_size: int = 1
    tensor_size: int = 1
    tensor_dims: Sequence[int] = ()
    """The dimensions that are cut. Tensor ranks count through the parts, the last one fastest."""
    tensor_parts: Sequence[int] = ()
    """Equal parts in each. With fewer in all than tensor ranks, rank r has part r modulo that."""
    zero: ZeroCut | None = None
    """None: the data ranks are replicas."""

    def __post_init__(self) -> None:
        _settle(self, 1, "data_size", "tensor_size")
        _settle(self, None, "tensor_dims", many=True)
        _settle(self, 1, "tensor_parts", many=True)
        _require(
            len(self.tensor_dims) == len(self.tensor_parts),
            f"tensor_dims {self.tensor_dims} and tensor_parts {self.tensor_parts} differ in length",
        )
        _require(
            self.tensor_size % math.prod(self.tensor_parts) == 0,
            f"tensor_parts {self.tensor_parts} do not divide tensor_size {self.tensor_size}",
        )
        if self.zero is not None:
            needed = self.zero.first_rank + len(self.zero.offsets)
            _require(
                needed <= self.data_size,
                f"the ZeRO cut needs {needed} data ranks, and data_size is {self.data_size}",
            )

    def part_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Of one tensor-parallel part of a tensor of this shape."""
        sizes = list(shape)
        for dim, parts in _cuts(self, len(shape)):
            _require(
                sizes[dim] % parts == 0,
                f"dimension {dim} has size {sizes[dim]}, which does not divide into {parts} parts",
            )
            sizes[dim] //= parts
        return tuple(sizes)


def _cuts(sharding: Sharding, ndim: int) -> list[tuple[int, int]]:
    dims = sharding.tensor_dims
    _require(
        all(-ndim <= dim < ndim for dim in dims) and len({dim % ndim for dim in dims}) == len(dims),
        f"tensor_dims {dims} are not different dimensions of a tensor that has {ndim}",
    )
    return [(dim % ndim, parts) for dim, parts in zip(dims, sharding.tensor_parts, strict=True)]


@dataclass(frozen=True)
class Place:
    """Which rank's shard this is, and of what sharding."""

    data_rank: int
    tensor_rank: int
    sharding: Sharding

    def __post_init__(self) -> None:
        _settle(self, 0, "data_rank", "tensor_rank")
        sizes = self.sharding.data_size, self.sharding.tensor_size
        _require(
            self.data_rank < sizes[0] and self.tensor_rank < sizes[1],
            f"{_name(self.data_rank, self.tensor_rank)} is outside {sizes[0]} x {sizes[1]} ranks",
        )

    def to_dict(self) -> dict[str, Any]:
        """For `json.dumps`."""
        return asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Place":
        try:
            sharding = dict(values["sharding"])
            if sharding.get("zero") is not None:
                sharding["zero"] = ZeroCut(**sharding["zero"])
            return cls(**{**values, "sharding": Sharding(**sharding)})
        except ShardError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise ShardError(f"not the metadata of a place: {error!r}") from None


class Shard(NamedTuple):
    tensor: Tensor
    place: Place


def _name(data_rank: int, tensor_rank: int) -> str:
    return f"(data rank {data_rank}, tensor rank {tensor_rank})"


def _parts(whole: Tensor, sharding: Sharding) -> list[Tensor]:
    """Views, in the order of the tensor ranks."""
    views = [whole]
    for dim, parts in _cuts(sharding, whole.ndim):
        views = [part for view in views for part in view.tensor_split(parts, dim)]
    return views


def unmerge_param(tensor: Tensor, target: Sharding) -> list[Shard]:
    """Every rank's shard, by data rank and then tensor rank. Each is a contiguous copy.

    Under a ZeRO cut all are flat, and a rank that holds nothing gets an empty one.
    """
    shape, zero = target.part_shape(tensor.shape), target.zero
    parts = _parts(tensor.detach(), target)
    if zero is not None:
        _require(
            zero.shape == shape, f"the ZeRO cut is of shape {zero.shape}, and a part is {shape}"
        )
        parts = [part.flatten() for part in parts]
    shards = []
    for data, rank in itertools.product(range(target.data_size), range(target.tensor_size)):
        part = parts[rank % len(parts)]
        own = part if zero is None else part[zero.span(data)]
        copy = own.clone(memory_format=torch.contiguous_format)
        shards.append(Shard(copy, Place(data, rank, target)))
    return shards


def merge_param(shards: Iterable[tuple[Tensor, Place]]) -> Tensor:
    """The whole tensor, from every rank's shard in any order. Replicas must match to the bit."""
    given = [Shard(tensor.detach(), place) for tensor, place in shards]
    _require(given, "there are no shards to merge")
    first, sharding = given[0], given[0].place.sharding
    for shard in given:
        _require_alike(first, shard)
    ranks = itertools.product(range(sharding.data_size), range(sharding.tensor_size))
    present = {(place.data_rank, place.tensor_rank) for _, place in given}
    missing = list(itertools.islice((_name(*r) for r in ranks if r not in present), _MOST_NAMED))
    count = sharding.data_size * sharding.tensor_size - len(present)
    _require(not missing, f"{count} missing shard{'s' * (count > 1)}: {', '.join(missing)}")

    zero, num_parts = sharding.zero, math.prod(sharding.tensor_parts)
    distinct: dict[tuple[int, int], Shard] = {}
    for shard in given:
        key = shard.place.tensor_rank % num_parts, shard.place.data_rank if zero else 0
        if (kept := distinct.setdefault(key, shard)) is not shard:
            same = torch.equal(_bits(kept.tensor), _bits(shard.tensor))
            _require(same, f"replicas differ: {_pair(kept, shard)}")

    shape = list(zero.shape if zero else first.tensor.shape)
    for dim, parts in _cuts(sharding, len(shape)):
        shape[dim] *= parts
    whole = first.tensor.new_empty(shape)
    for index, part in enumerate(_parts(whole, sharding)):
        slices = [distinct[index, data].tensor for data in range(sharding.data_size if zero else 1)]
        part.copy_(torch.cat(slices).view(part.shape) if zero else slices[0])
    return whole


def _bits(tensor: Tensor) -> Tensor:
    """So that a NaN equals its copy."""
    flat = tensor.new_empty(tensor.numel()).copy_(tensor.flatten())
    return flat.view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)


def _pair(one: Shard, other: Shard) -> str:
    return " and ".join(_name(place.data_rank, place.tensor_rank) for _, place in (one, other))


def _require_alike(first: Shard, shard: Shard) -> None:
    ours, theirs = first.place.sharding, shard.place.sharding
    facts = {key.name: (getattr(ours, key.name), getattr(theirs, key.name)) for key in fields(ours)}
    for key in ("dtype", "device") if ours.zero else ("dtype", "device", "shape"):
        facts[key] = getattr(first.tensor, key), getattr(shard.tensor, key)
    for key, (one, other) in facts.items():
        if one != other:
            raise ShardError(f"mixed metadata: {_pair(first, shard)} have {key} {one} and {other}")
    if ours.zero is not None:
        span, place = ours.zero.span(shard.place.data_rank), shard.place
        _require(
            shard.tensor.shape == (span.stop - span.start,),
            f"{_name(place.data_rank, place.tensor_rank)} has shape {tuple(shard.tensor.shape)}, "
            f"and its ZeRO slice is {span.stop - span.start} elements long",
        )
