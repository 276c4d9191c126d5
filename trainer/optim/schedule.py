"""Learning-rate schedules: constant, cosine, and warmup-stable-decay (WSD; Hu et al., 2024).

The rate is a pure function of the step, so a checkpoint holds no scheduler state. Under a ramp of
the batch size, a smaller batch counts as a fraction of a step, so the schedule follows tokens.
"""

import math
from collections.abc import Callable

from meshmoe.trainer.config.train import ScheduleConfig

# Each falls from 1 to 0 as the decay's progress rises from 0 to 1.
_DECAY_SHAPES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
}


def lr_factor(config: ScheduleConfig, step: float, steps: float) -> float:
    """Return the fraction of the peak learning rate at `step`, counted from 1, of `steps`."""
    warmup: float = config.warmup_steps
    if step <= warmup:
        return step / warmup
    if config.kind == "constant":
        return 1.0
    if config.kind == "cosine":  # decays from the end of the warm-up
        decay_start = warmup
        decay_steps = config.decay_steps or steps - warmup
        shape = config.decay_shape or "cosine"
    else:  # WSD decays at the end of the run, by default over its last fifth
        decay_start = max(warmup, steps - (config.decay_steps or max(1, steps // 5)))
        decay_steps = steps - decay_start
        shape = config.decay_shape or "linear"
    progress = min(1.0, max(0.0, (step - decay_start) / decay_steps))
    floor = config.min_lr_ratio
    return floor + (1 - floor) * _DECAY_SHAPES[shape](progress)
