"""Splits a tensor into tensor-parallel and ZeRO shards, and merges such shards again.

Sharding has two stages. Tensor parallelism splits a tensor into equal *parts* along one or more
dimensions (Shoeybi et al., 2019). ZeRO may then flatten each part and spread it in *slices* over
the data-parallel ranks (Rajbhandari et al., 2020).

This module is public: see docs/shards.md. It needs no process group, and touches no file.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

__all__ = ["Place", "Shard", "ShardError", "Sharding", "ZeroCut", "merge_param", "unmerge_param"]

_MAX_RANKS_SHOWN = 4


class ShardError(ValueError):
    """Invalid sharding metadata, or shards that do not form one tensor."""


def _require(condition: object, message: str) -> None:
    """Like `assert`, but it also applies under `python -O`."""
    if not condition:
        raise ShardError(message)


def _is_int(value: object, minimum: int | None) -> bool:
    return type(value) is int and (minimum is None or value >= minimum)


def _check_ints(owner: object, minimum: int, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        _require(_is_int(value, minimum), f"{name} must be an integer ≥ {minimum}, not {value!r}")


def _check_int_lists(owner: object, minimum: int | None, *names: str) -> None:
    """Check fields that hold integers, and store them as tuples, since JSON gives lists."""
    bound = "" if minimum is None else f" ≥ {minimum}"
    for name in names:
        values = getattr(owner, name)
        valid = isinstance(values, list | tuple) and all(_is_int(one, minimum) for one in values)
        _require(valid, f"{name} must be a list of integers{bound}, not {values!r}")
        object.__setattr__(owner, name, tuple(values))


@dataclass(frozen=True)
class ZeroCut:
    """How ZeRO spreads one flattened tensor-parallel part over consecutive data ranks."""

    offsets: Sequence[int]
    """Where each slice starts, from 0. The last runs to the end."""
    first_rank: int
    """The data rank with the first slice. Ranks outside the range of slices hold nothing."""
    numel: int
    """The number of elements in the part."""
    shape: Sequence[int]
    """The part's shape before it was flattened."""

    def __post_init__(self) -> None:
        _check_ints(self, 0, "first_rank", "numel")
        _check_int_lists(self, 0, "offsets", "shape")
        _require(
            math.prod(self.shape) == self.numel,
            f"the ZeroCut has {self.numel} elements, and its shape {self.shape} does not",
        )
        rising = all(a <= b for a, b in itertools.pairwise([*self.offsets, self.numel]))
        _require(
            self.offsets[:1] == (0,) and rising,
            f"ZeRO offsets must rise from 0 to at most {self.numel}, and are {self.offsets}",
        )

    @classmethod
    def even(cls, shape: Sequence[int], ranks: int) -> "ZeroCut":
        """Return equal slices, as `torch.chunk` makes them: the last may be short or empty."""
        _require(ranks >= 1, f"a ZeroCut needs a rank, and has {ranks}")
        numel = math.prod(shape)
        length = max(1, (numel + ranks - 1) // ranks)
        return cls(tuple(range(0, max(1, numel), length)), 0, numel, tuple(shape))

    def span(self, data_rank: int) -> slice:
        """Return the slice of the flattened part that this rank holds."""
        index, edges = data_rank - self.first_rank, [*self.offsets, self.numel]
        return slice(*edges[index : index + 2]) if 0 <= index < len(self.offsets) else slice(0, 0)


@dataclass(frozen=True)
class Sharding:
    """How one tensor is sharded over `data_size` x `tensor_size` ranks."""

    data_size: int = 1
    tensor_size: int = 1
    tensor_dims: Sequence[int] = ()
    """The sharded dimensions. As the tensor rank counts up, the last of them varies fastest."""
    tensor_parts: Sequence[int] = ()
    """The number of equal parts in each of those dimensions. If there are P parts in all, tensor
    rank r has part r % P."""
    zero: ZeroCut | None = None
    """How ZeRO shards each part. With None, the data ranks hold replicas."""

    def __post_init__(self) -> None:
        _check_ints(self, 1, "data_size", "tensor_size")
        _check_int_lists(self, None, "tensor_dims")
        _check_int_lists(self, 1, "tensor_parts")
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
                f"the ZeroCut needs {needed} data ranks, and data_size is {self.data_size}",
            )

    def part_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of one tensor-parallel part of a tensor of this shape."""
        sizes = list(shape)
        for dim, parts in _sharded_dims(self, len(shape)):
            _require(
                sizes[dim] % parts == 0,
                f"dimension {dim} has size {sizes[dim]}, which does not divide into {parts} parts",
            )
            sizes[dim] //= parts
        return tuple(sizes)


def _sharded_dims(sharding: Sharding, ndim: int) -> list[tuple[int, int]]:
    """Return each sharded dimension, made non-negative, with its number of parts."""
    dims = sharding.tensor_dims
    _require(
        all(-ndim <= dim < ndim for dim in dims) and len({dim % ndim for dim in dims}) == len(dims),
        f"tensor_dims {dims} are not different dimensions of a tensor that has {ndim}",
    )
    return [(dim % ndim, parts) for dim, parts in zip(dims, sharding.tensor_parts, strict=True)]


@dataclass(frozen=True)
class Place:
    """A shard's metadata: the rank that holds it, and the sharding that it belongs to."""

    data_rank: int
    tensor_rank: int
    sharding: Sharding

    def __post_init__(self) -> None:
        _check_ints(self, 0, "data_rank", "tensor_rank")
        sizes = self.sharding.data_size, self.sharding.tensor_size
        _require(
            self.data_rank < sizes[0] and self.tensor_rank < sizes[1],
            f"{_label(self.data_rank, self.tensor_rank)} is outside {sizes[0]} x {sizes[1]} ranks",
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the place as plain data, for `json.dumps`."""
        return asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Place":
        """Rebuild a place from what `to_dict` returned."""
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
    """What one rank holds of a tensor."""

    tensor: Tensor
    place: Place


def _label(data_rank: int, tensor_rank: int) -> str:
    return f"(data rank {data_rank}, tensor rank {tensor_rank})"


def _parts(unsharded: Tensor, sharding: Sharding) -> list[Tensor]:
    """Return views of the tensor-parallel parts, in the order of the tensor ranks."""
    views = [unsharded]
    for dim, parts in _sharded_dims(sharding, unsharded.ndim):
        views = [part for view in views for part in view.tensor_split(parts, dim)]
    return views


def unmerge_param(tensor: Tensor, target: Sharding) -> list[Shard]:
    """Split a tensor into every rank's shard, ordered by data rank and then tensor rank.

    Each shard is a contiguous copy. With ZeRO they are flat, and may be empty.
    """
    shape, zero = target.part_shape(tensor.shape), target.zero
    parts = _parts(tensor.detach(), target)
    if zero is not None:
        _require(
            zero.shape == shape, f"the ZeroCut is of shape {zero.shape}, and a part is {shape}"
        )
        parts = [part.flatten() for part in parts]
    shards = []
    for data, rank in itertools.product(range(target.data_size), range(target.tensor_size)):
        part = parts[rank % len(parts)]
        local = part if zero is None else part[zero.span(data)]
        copy = local.clone(memory_format=torch.contiguous_format)
        shards.append(Shard(copy, Place(data, rank, target)))
    return shards


def merge_param(shards: Iterable[tuple[Tensor, Place]]) -> Tensor:
    """Merge every rank's shard, in any order. Replicas must match bit for bit."""
    given = [Shard(tensor.detach(), place) for tensor, place in shards]
    _require(given, "there are no shards to merge")
    first, sharding = given[0], given[0].place.sharding
    for shard in given:
        _require_compatible(first, shard)
    ranks = itertools.product(range(sharding.data_size), range(sharding.tensor_size))
    present = {(place.data_rank, place.tensor_rank) for _, place in given}
    missing = list(
        itertools.islice((_label(*r) for r in ranks if r not in present), _MAX_RANKS_SHOWN)
    )
    count = sharding.data_size * sharding.tensor_size - len(present)
    noun = "shard" if count == 1 else "shards"
    _require(not missing, f"{count} missing {noun}: {', '.join(missing)}")

    # Keep one replica of each (part, ZeRO slice).
    zero, num_parts = sharding.zero, math.prod(sharding.tensor_parts)
    distinct: dict[tuple[int, int], Shard] = {}
    for shard in given:
        key = shard.place.tensor_rank % num_parts, shard.place.data_rank if zero else 0
        if (kept := distinct.setdefault(key, shard)) is not shard:
            same = torch.equal(_bits(kept.tensor), _bits(shard.tensor))
            _require(same, f"replicas differ: {_pair_label(kept, shard)}")

    shape = list(zero.shape if zero else first.tensor.shape)
    for dim, parts in _sharded_dims(sharding, len(shape)):
        shape[dim] *= parts
    unsharded = first.tensor.new_empty(shape)
    for index, part in enumerate(_parts(unsharded, sharding)):
        if zero is None:
            part.copy_(distinct[index, 0].tensor)
        else:
            slices = [distinct[index, data].tensor for data in range(sharding.data_size)]
            part.copy_(torch.cat(slices).view(part.shape))
    return unsharded


def _bits(tensor: Tensor) -> Tensor:
    """Return the tensor's bytes, so that a NaN compares equal to its copy."""
    flat = tensor.new_empty(tensor.numel()).copy_(tensor.flatten())
    return flat.view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)


def _pair_label(one: Shard, other: Shard) -> str:
    return " and ".join(_label(place.data_rank, place.tensor_rank) for _, place in (one, other))


def _require_compatible(first: Shard, shard: Shard) -> None:
    """Require that two shards can belong to the same tensor."""
    ours, theirs = first.place.sharding, shard.place.sharding
    properties = {
        key.name: (getattr(ours, key.name), getattr(theirs, key.name)) for key in fields(ours)
    }
    for key in ("dtype", "device") if ours.zero else ("dtype", "device", "shape"):
        properties[key] = getattr(first.tensor, key), getattr(shard.tensor, key)
    for key, (one, other) in properties.items():
        if one != other:
            raise ShardError(
                f"mixed metadata: {_pair_label(first, shard)} have {key} {one} and {other}"
            )
    if ours.zero is not None:
        span, place = ours.zero.span(shard.place.data_rank), shard.place
        _require(
            shard.tensor.shape == (span.stop - span.start,),
            f"{_label(place.data_rank, place.tensor_rank)} has shape {tuple(shard.tensor.shape)}, "
            f"and its ZeRO slice is {span.stop - span.start} elements long",
        )
