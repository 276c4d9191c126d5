"""Analyses a pipeline schedule: when a rank holds the most, and how long its bubble is.

An action is a forward pass (F), a backward pass (B) or a deferred wgrad (W) of one micro-batch.
The orders of actions are the trainer's. A long steady state only repeats itself, so it is skipped.
"""

import functools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.parallel.pipeline.schedules import (
    Action,
    Kind,
    compute_order,
    in_dependency_order,
    turns,
)

_FIELDS = {"F": 0, "B": 1, "W": 2}  # of `Seconds`
_MOST_SIMULATED = 1000  # actions: a search times thousands of layouts


class Moment(NamedTuple):
    """The start of an action. Each field has an entry for each local stage."""

    forwards: tuple[int, ...]  # micro-batches so far
    backwards: tuple[int, ...]
    finished: tuple[int, ...]  # those that have had their wgrad too
    actions: tuple[Kind | None, ...]

    @property
    def stage(self) -> int:
        return next(index for index, kind in enumerate(self.actions) if kind)


def moments(stages: Stages, count: int, rank: int) -> Iterator[Moment]:
    """Yield the start of each of a rank's actions, in a step of `count` micro-batches."""
    order = list(compute_order(stages, count, rank))
    return _moments_at(stages, order, range(len(order)))


def _moments_at(
    stages: Stages, order: Sequence[Action], positions: Container[int]
) -> Iterator[Moment]:
    local_stages = len(stages.layer_counts) // stages.ranks
    done = {kind: [0] * local_stages for kind in "FBW"}
    finished = done["W" if stages.splits_backward else "B"]
    for position, (kind, stage) in enumerate(order):
        if position in positions:
            actions = tuple(kind if index == stage else None for index in range(local_stages))
            yield Moment(tuple(done["F"]), tuple(done["B"]), tuple(finished), actions)
        done[kind][stage] += 1


def _steady_micro_batches(stages: Stages, count: int) -> int:
    """Count the micro-batches that can be left out without changing the warm-up or cool-down."""
    if stages.schedule == "gpipe" or count % stages.ranks:
        return 0
    return max(0, count - 4 * stages.ranks)


@functools.lru_cache(maxsize=4096)
def possible_peaks(stages: Stages, count: int, rank: int) -> list[Moment]:
    """Return the few moments at which a rank's memory can peak.

    For each stage and kind of action, they are the last moment with the most micro-batches in
    flight, and the last of all. Moments before the stage has any gradients are counted separately.
    """
    skipped = _steady_micro_batches(stages, count)
    order = list(compute_order(stages, count - skipped, rank))
    finishing, in_flight, has_finished = "W" if stages.splits_backward else "B", 0, set[int]()
    fullest: dict[object, tuple[int, int]] = {}
    last: dict[object, int] = {}
    for position, action in enumerate(order):
        key = action, action[1] in has_finished
        if key not in fullest or in_flight >= fullest[key][0]:
            fullest[key] = in_flight, position
        last[action] = position
        if action[0] == "F":
            in_flight += 1
        elif action[0] == finishing:
            in_flight -= 1
            has_finished.add(action[1])
    positions = {*(position for _, position in fullest.values()), *last.values()}
    found = _moments_at(stages, order, positions)
    peaks = [_advanced(one, skipped) if one.finished[one.stage] else one for one in found]
    # The fullest come first, as a search stops at the first that does not fit.
    return sorted(peaks, key=lambda one: sum(one.finished) - sum(one.forwards))


def _advanced(moment: Moment, micro_batches: int) -> Moment:
    forwards, backwards, finished = (tuple(n + micro_batches for n in one) for one in moment[:3])
    return Moment(forwards, backwards, finished, moment.actions)


@functools.lru_cache(maxsize=4096)
def consecutive_wgrads(stages: Stages, count: int, rank: int) -> list[int]:
    """Count each local stage's W actions that follow another with no B between them.

    The root unit has no new gradient then, so FSDP does not reduce it.
    """
    local_stages = len(stages.layer_counts) // stages.ranks
    latest, times = ["W"] * local_stages, [0] * local_stages
    for kind, stage in compute_order(stages, count - _steady_micro_batches(stages, count), rank):
        if kind == "W" and latest[stage] == "W":
            times[stage] += 1
        if kind != "F":
            latest[stage] = kind
    return times


@functools.lru_cache(maxsize=4096)
def paired_micro_batches(stages: Stages, count: int, rank: int) -> float:
    """Count the micro-batches whose passes overlap with another's, as a mean over local stages."""
    skipped = _steady_micro_batches(stages, count)
    pairs = sum(len(turn) == 2 for turn in turns(stages, count - skipped, rank))
    return skipped + pairs * stages.ranks / len(stages.layer_counts)


class Seconds(NamedTuple):
    """The time of one micro-batch."""

    forward: float
    dgrad: float  # the backward pass without the weights' gradients
    wgrad: float


def bubble_of_even_stages(stages: Stages, count: int, rank: Seconds) -> float:
    """Return the bubble by formula. `rank` is the time of all of one rank's stages together."""
    forward, dgrad, wgrad = rank
    if stages.schedule == "zero_bubble":
        wait = forward + dgrad - wgrad
    elif stages.schedule == "zbv":
        filled = min(1, (count - stages.ranks) / (stages.ranks - 1))
        wait = max(dgrad, dgrad + max(forward, dgrad) - 2 * wgrad * filled)
    elif stages.schedule == "dualpipev":  # the passes of a pair take as long as one after the other
        mismatch = dgrad - forward * stages.ranks / (stages.ranks - 1)
        wait = forward + dgrad - wgrad + max(0, mismatch)
    else:
        wait = forward + dgrad + wgrad
    return (stages.ranks - 1) * wait * stages.ranks / len(stages.layer_counts)


def is_quick_to_simulate(stages: Stages, count: int) -> bool:
    count -= _steady_micro_batches(stages, count)
    return 3 * len(stages.layer_counts) * count <= _MOST_SIMULATED


def simulated_bubble(stages: Stages, count: int, by_stage: Sequence[Seconds]) -> float:
    """Return how long the busiest rank waits, by simulation. This allows for uneven stages."""
    count -= _steady_micro_batches(stages, count)
    if not stages.splits_backward:
        by_stage = [Seconds(one.forward, one.dgrad + one.wgrad, 0) for one in by_stage]
    ends, free, busy = [0.0], [0.0] * stages.ranks, [0.0] * stages.ranks
    for rank, (kind, stage, _, backward_stage), sources in in_dependency_order(stages, count):
        time = free[rank]
        for source in sources:
            time = max(time, ends[source])
        time += by_stage[stage][_FIELDS[kind]]
        if backward_stage is not None:
            time += by_stage[backward_stage].dgrad
        free[rank] = time
        ends.append(time)
    for stage, seconds in enumerate(by_stage):
        busy[stages.rank_of(stage)] += count * sum(seconds)
    return max(free) - max(busy)
