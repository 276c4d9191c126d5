"""The time that a pipeline's busiest rank spends waiting for the others."""

from collections.abc import Sequence
from typing import NamedTuple

from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.parallel.pipeline.schedules import in_dependency_order
from meshmoe.trainer.planner.cost.order import steady

_MOST_PLAYED = 1000  # actions: a search times thousands of layouts


class Seconds(NamedTuple):
    """Of one micro-batch."""

    forward: float
    inputs: float  # the backward pass, without
    weights: float  # the weights' gradients


def when_even(stages: Stages, count: int, rank: Seconds) -> float:
    """If all stages take alike. `rank` is of a rank's stages together."""
    forward, inputs, weights = rank
    if stages.schedule == "zero_bubble":
        waits = forward + inputs - weights
    elif stages.schedule == "zbv":
        filled = min(1, (count - stages.ranks) / (stages.ranks - 1))
        waits = max(inputs, inputs + max(forward, inputs) - 2 * weights * filled)
    elif stages.schedule == "dualpipev":  # its pairs of passes run one after the other
        uneven = inputs - forward * stages.ranks / (stages.ranks - 1)
        waits = forward + inputs - weights + max(0, uneven)
    else:
        waits = forward + inputs + weights
    return (stages.ranks - 1) * waits * stages.ranks / len(stages.layer_counts)


def playable(stages: Stages, count: int) -> bool:
    return 3 * len(stages.layer_counts) * (count - steady(stages, count)) <= _MOST_PLAYED


def played(stages: Stages, count: int, by_stage: Sequence[Seconds]) -> float:
    """Plays the schedule through, so it sees stages that are uneven."""
    count -= steady(stages, count)
    if not stages.splits_backward:
        by_stage = [Seconds(one.forward, one.inputs + one.weights, 0) for one in by_stage]
    ends, free, busy = [0.0], [0.0] * stages.ranks, [0.0] * stages.ranks
    for rank, stage, kind, source in in_dependency_order(stages, count):
        free[rank] = max(free[rank], ends[source]) + by_stage[stage][kind]
        ends.append(free[rank])
    for stage, seconds in enumerate(by_stage):
        busy[stages.rank_of(stage)] += count * sum(seconds)
    return max(free) - max(busy)
