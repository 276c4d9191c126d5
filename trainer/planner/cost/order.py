"""The moments of a pipeline rank's step, and those at which it holds most."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.parallel.pipeline.schedules import Kind, compute_order


class Moment(NamedTuple):
    """As an action begins. The counts are of micro-batches, by the rank's own stages."""

    kind: Kind
    stage: int
    forwards: tuple[int, ...]
    backwards: tuple[int, ...]
    finished: tuple[int, ...]  # with their weights' gradients

    @property
    def in_flight(self) -> list[int]:
        return [a - b for a, b in zip(self.forwards, self.backwards, strict=True)]

    @property
    def put_off(self) -> list[int]:
        return [a - b for a, b in zip(self.backwards, self.finished, strict=True)]


def moments(stages: Stages, count: int, rank: int) -> Iterator[Moment]:
    own = len(stages.layer_counts) // stages.ranks
    done = {kind: [0] * own for kind in "FBW"}
    finished = done["W" if stages.splits_backward else "B"]
    for kind, stage in compute_order(stages, count, rank):
        yield Moment(kind, stage, tuple(done["F"]), tuple(done["B"]), tuple(finished))
        done[kind][stage] += 1


def steady(stages: Stages, count: int) -> int:
    """Micro-batches that could be left out with no change to the start or the end."""
    repeats = stages.schedule != "gpipe" and count % stages.ranks == 0
    return max(0, count - 4 * stages.ranks) * repeats


@functools.lru_cache(maxsize=4096)
def fullest_moments(stages: Stages, count: int, rank: int) -> list[Moment]:
    """Of each stage's actions of each kind: the last with the most in flight, and the last of all.

    Those before the stage's first backward pass count apart, as it has no gradients yet. A long
    steady state is cut short, and its counts are added back.
    """
    skipped = steady(stages, count)
    fullest: dict[tuple[Kind, int, bool], tuple[int, Moment]] = {}
    last: dict[tuple[Kind, int], Moment] = {}
    for moment in moments(stages, count - skipped, rank):
        held, begun = sum(moment.forwards) - sum(moment.finished), moment.finished[moment.stage] > 0
        if held >= fullest.get(key := (moment.kind, moment.stage, begun), (0,))[0]:
            fullest[key] = held, moment
        last[moment.kind, moment.stage] = moment
    found = dict.fromkeys([*(moment for _, moment in fullest.values()), *last.values()])
    return [_later(moment, skipped * (moment.finished[moment.stage] > 0)) for moment in found]


def _later(moment: Moment, by: int) -> Moment:
    counts = (tuple(count + by for count in counts) for counts in moment[2:])
    return Moment(moment.kind, moment.stage, *counts)


@functools.lru_cache(maxsize=4096)
def in_a_row(stages: Stages, count: int, rank: int) -> list[int]:
    """By stage: how often weights' gradients are finished with no backward pass since the last."""
    own = len(stages.layer_counts) // stages.ranks
    latest, times = ["W"] * own, [0] * own
    for kind, stage in compute_order(stages, count - steady(stages, count), rank):
        if kind != "F":
            times[stage] += kind == latest[stage] == "W"
            latest[stage] = kind
    return times
