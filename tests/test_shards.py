"""The public shard library."""

import json
import math
import random
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from meshmoe.shards import (
    Place,
    Shard,
    ShardError,
    Sharding,
    ZeroCut,
    merge_param,
    unmerge_param,
)
from tests.helpers import ROOT, shell

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool]


def draw_sharding(rng, shape):
    dims = rng.sample(range(len(shape)), rng.randint(0, len(shape)))
    parts = [rng.choice([n for n in (1, 2, 3) if shape[dim] % n == 0]) for dim in dims]
    dims = [dim - len(shape) if rng.randint(0, 1) else dim for dim in dims]
    sharding = Sharding(rng.randint(1, 5), math.prod(parts) * rng.randint(1, 2), dims, parts)
    if rng.random() < 0.3:
        return sharding
    part, first = sharding.part_shape(shape), rng.randrange(sharding.data_size)
    offsets = [
        rng.randint(0, math.prod(part)) for _ in range(rng.randrange(sharding.data_size - first))
    ]
    return replace(sharding, zero=ZeroCut([0, *sorted(offsets)], first, math.prod(part), part))


def by_numpy(unsharded, place):
    sharding = place.sharding
    index = place.tensor_rank % math.prod(sharding.tensor_parts)
    where = np.unravel_index(index, sharding.tensor_parts) if sharding.tensor_parts else ()
    for dim, parts, at in zip(sharding.tensor_dims, sharding.tensor_parts, where, strict=True):
        unsharded = np.split(unsharded, parts, dim)[at]
    if sharding.zero is None:
        return unsharded.tolist()
    slices = dict(
        enumerate(np.split(unsharded.ravel(), sharding.zero.offsets[1:]), sharding.zero.first_rank)
    )
    return slices[place.data_rank].tolist() if place.data_rank in slices else []


@pytest.mark.parametrize("seed", range(10))
def test_round_trips_over_random_shapes_shardings_and_orders(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    for _ in range(40):
        shape = [rng.choice([0, 1, 2, 3, 4, 5, 6, 6, 12]) for _ in range(rng.randint(0, 3))]
        numbers = torch.randn(shape[::-1], generator=generator).permute(
            list(range(len(shape)))[::-1]
        )
        unsharded = merged = (9 * numbers).to(rng.choice(DTYPES))
        for _ in range(2):
            sharding = draw_sharding(rng, shape)
            shards = unmerge_param(merged, sharding)
            assert len(shards) == sharding.data_size * sharding.tensor_size
            for tensor, place in shards:
                assert tensor.tolist() == by_numpy(unsharded.double().numpy(), place)
            shards += rng.choices(shards, k=rng.randint(0, 2))
            rng.shuffle(shards)
            stored = [(tensor, json.dumps(place.to_dict())) for tensor, place in shards]
            merged = merge_param((t, Place.from_dict(json.loads(text))) for t, text in stored)
            assert merged.dtype == unsharded.dtype and torch.equal(merged, unsharded)


def test_nan_survives_and_no_result_shares_memory():
    unsharded = torch.tensor([torch.nan, -0.0, torch.inf])
    shards = unmerge_param(unsharded, Sharding(data_size=2))
    merged = merge_param(shards)
    assert torch.equal(merged.view(torch.int32), unsharded.view(torch.int32))
    assert (
        len({t.data_ptr() for t in (unsharded, merged, *(shard.tensor for shard in shards))}) == 4
    )


UNSHARDED = torch.arange(24.0).view(4, 6)
PLAIN = Sharding(2, 2, [1], [2])
ZERO = replace(PLAIN, zero=ZeroCut.even((4, 3), 2))


def merge_with_last(sharding, change):
    *others, last = unmerge_param(UNSHARDED, sharding)
    return merge_param([*others, *change(last)])


MISTAKES = {
    "no shards": lambda: merge_param([]),
    r"1 missing shard: \(data rank 1, tensor rank 1\)": lambda: merge_with_last(ZERO, lambda s: []),
    r"replicas differ: \(data rank 0, tensor rank 1\) and \(data rank 1, tensor rank 1\)": lambda: (
        merge_with_last(PLAIN, lambda s: [Shard(s.tensor + 1, s.place)])
    ),
    "replicas differ": lambda: merge_with_last(ZERO, lambda s: [s, Shard(-s.tensor, s.place)]),
    "mixed metadata.*zero": lambda: merge_with_last(
        ZERO, lambda s: unmerge_param(UNSHARDED, PLAIN)[3:]
    ),
    "mixed metadata.*dtype": lambda: merge_with_last(ZERO, lambda s: [(s.tensor.half(), s.place)]),
    "mixed metadata.*shape": lambda: merge_with_last(PLAIN, lambda s: [(s.tensor.T, s.place)]),
    "slice is 6 elements": lambda: merge_with_last(ZERO, lambda s: [(s.tensor[1:], s.place)]),
    "size 6, which does not divide into 4": lambda: unmerge_param(
        UNSHARDED, Sharding(1, 4, [1], [4])
    ),
    "not different dimensions": lambda: unmerge_param(UNSHARDED, Sharding(1, 4, [1, -1], [2, 2])),
    r"a part is \(4, 2\)": lambda: unmerge_param(UNSHARDED[:, :4], ZERO),
    "do not divide tensor_size 3": lambda: Sharding(1, 3, [0], [2]),
    "differ in length": lambda: Sharding(1, 2, [0, 1], [2]),
    "needs 3 data ranks": lambda: Sharding(2, zero=ZeroCut([0, 1], 1, 2, [2])),
    "must rise from 0": lambda: ZeroCut([0, 3, 2], 0, 4, [4]),
    "has 5 elements": lambda: ZeroCut([0], 0, 5, [4]),
    "data_size must be an integer ≥ 1": lambda: Sharding(0),
    "outside 2 x 2": lambda: Place(2, 0, PLAIN),
    "not the metadata of a place": lambda: Place.from_dict({"data_rank": 0}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ShardError, match=message):
        MISTAKES[message]()


@pytest.mark.slow
def test_mistakes_are_caught_under_python_o():
    script = f"import {__name__} as t; [t.test_a_mistake_is_named(m) for m in t.MISTAKES]; print(1)"
    result = shell(sys.executable, "-O", "-c", script, cwd=ROOT)
    assert result.stdout == "1\n", result.stderr


def test_the_manuals_example():
    example = (ROOT / "docs/shards.md").read_text().split("```python")[1].split("```")[0]
    exec(example, names := {})
    assert names["shards"][4].tensor.tolist() == [0, 1, 2, 6]
