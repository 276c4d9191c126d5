"""Bytes by what they hold."""

import operator
from typing import NamedTuple

from meshmoe.trainer.planner.cost.shapes import Setting

_LEAST_MARGIN = 0.2


class Bytes(NamedTuple):
    """A level, or a change of one."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    gathered: float = 0
    activations: float = 0
    dispatch: float = 0
    logits: float = 0
    pipeline: float = 0
    margin: float = 0  # what uneven routing may add

    def plus(self, other: "Bytes", times: float = 1) -> "Bytes":
        more = other if times == 1 else [size * times for size in other]
        return tuple.__new__(Bytes, map(operator.add, self, more))


class Scale:
    """Weighs levels with the margin, so that the fullest moment is the one that needs most."""

    def __init__(self, setting: Setting) -> None:
        more = setting.busiest(setting.layout.expert) - 1
        self.uneven = more and max(more, _LEAST_MARGIN)  # so many more rows may reach a rank

    def size(self, level: Bytes) -> float:
        return sum(level) + self.uneven * level.dispatch
