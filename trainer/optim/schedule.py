"""The learning rate, as a pure function of the step."""

import math
from collections.abc import Callable

from meshmoe.trainer.config.schedule import ScheduleConfig

# From 1 to 0 as the decay's progress goes from 0 to 1.
_SHAPES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
}


def lr_factor(config: ScheduleConfig, step: int, steps: int) -> float:
    """The share of the peak rate at `step` (from 1) in a run of `steps`."""
    warmup = config.warmup_steps
    if step <= warmup:
        return step / warmup
    if config.kind == "constant":
        return 1.0
    if config.kind == "cosine":
        start, length, shape = warmup, config.decay_steps or steps - warmup, "cosine"
    else:
        start = max(warmup, steps - (config.decay_steps or max(1, steps // 5)))
        length, shape = steps - start, "linear"
    progress = min(1.0, max(0.0, (step - start) / length))
    floor = config.min_lr_ratio
    return floor + (1 - floor) * _SHAPES[config.decay_shape or shape](progress)
