"""Assigns a step's images to the encoder's data-parallel ranks, and to micro-batches there.

Every rank works out the same schedule from the images' sizes alone, so none has to be told it.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from meshmoe.models.flops import image_flops
from meshmoe.models.vision.images import Placed
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.vision_plan import MICRO_BATCH_PATCHES

_MAX_SWAPS, _EVEN_ENOUGH = 64, 1.005


def balance(costs: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """Return a rank for each cost that keeps the busiest rank's load low. `loads` is added to.

    Longest processing time first (Graham, 1969) gives a start, which moves and swaps improve.
    """
    ranks = np.empty(len(costs), np.int64)
    heap = sorted((load, rank) for rank, load in enumerate(loads.tolist()))
    order, chosen = np.argsort(-costs, kind="stable"), []
    for cost in costs[order].tolist():
        load, rank = heap[0]
        chosen.append(rank)
        heapq.heapreplace(heap, (load + cost, rank))
    ranks[order] = chosen
    np.add.at(loads, ranks, costs)
    # A swap with an item of no cost is a move, so each rank gets one of those.
    costs, ranks = np.r_[costs, np.zeros_like(loads)], np.r_[ranks, np.arange(len(loads))]
    for _ in range(_MAX_SWAPS):
        busiest = int(loads.argmax())
        if loads[busiest] <= _EVEN_ENOUGH * loads.mean():
            break
        own = np.flatnonzero(ranks == busiest)
        moved = costs[own, None] - costs
        peaks = np.maximum(loads[busiest] - moved, loads[ranks] + moved)
        row, other = np.unravel_index(peaks.argmin(), peaks.shape)
        if peaks[row, other] >= loads[busiest]:
            break
        loads[[busiest, ranks[other]]] += -moved[row, other], moved[row, other]
        ranks[own[row]] = ranks[other]
        if costs[other]:
            ranks[other] = busiest
    return ranks[: -len(loads)]


@dataclass(frozen=True)
class Wave:
    """Images whose features reach the decoder in one all_to_all."""

    micro_batches: range  # of the decoder, which wait for it
    passes: list[list[list[int]]]  # by the encoder's data rank and micro-batch: indices of images


@dataclass(frozen=True)
class Schedule:
    """Where and when each image of a global batch is encoded."""

    images: Sequence[Placed]  # their rows count through the global batch
    waves: list[Wave]
    flops: np.ndarray  # of each encoder data rank's forward passes
    local_batch: int  # the sequences of one of the decoder's data ranks


def schedule(images: Sequence[Placed], job: Job, *, streamed: bool) -> Schedule:
    """Schedule a global batch's images in one wave, or if `streamed` in one a micro-batch."""
    config, ranks = job.config, job.vision_layout.size("data")
    rows = np.array([image.row for image in images], np.int64)
    patches = np.array([image.grid[0] * image.grid[1] for image in images], np.int64)
    costs = image_flops(config.model, patches)
    micro_batches = rows // job.micro_batch_size % job.micro_batches
    everything, sizes = range(job.micro_batches), patches.tolist()
    loads, waves = np.zeros(ranks, np.int64), []
    for span in [range(n, n + 1) for n in everything] if streamed else [everything]:
        members = np.flatnonzero((micro_batches >= span.start) & (micro_batches < span.stop))
        members = members[
            np.argsort(-patches[members], kind="stable")
        ]  # equal sizes attend at once
        if config.vision_plan.balance:
            owners = balance(costs[members], loads)
        else:
            owners = rows[members] * ranks // config.train.global_batch_size
            np.add.at(loads, owners, costs[members])
        by_rank: list[list[int]] = [[] for _ in range(ranks)]
        for index, owner in zip(members.tolist(), owners.tolist(), strict=True):
            by_rank[owner].append(index)
        waves.append(Wave(span, [list(_micro_batches(own, sizes, job)) for own in by_rank]))
    return Schedule(images, waves, loads, job.micro_batches * job.micro_batch_size)


def _micro_batches(indices: list[int], patches: list[int], job: Job) -> Iterator[list[int]]:
    size = job.config.vision_plan.micro_batch_size
    limit = MICRO_BATCH_PATCHES * job.vision_layout.size("sequence")
    batch, total = list[int](), 0
    for index in indices:
        if batch and (total + patches[index] > limit if size is None else len(batch) == size):
            yield batch
            batch, total = [], 0
        batch.append(index)
        total += patches[index]
    if batch:
        yield batch
