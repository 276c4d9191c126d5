"""Keeps fp16 gradients between underflow and overflow."""

import torch
from torch import Tensor

_FIRST_SCALE = 2.0**16
_STEPS_TO_GROW = 1000


class LossScale:
    """Halves on an overflow and doubles after a calm stretch. All ranks see the same overflows."""

    def __init__(self, device: torch.device, *, dynamic: bool) -> None:
        self.dynamic = dynamic
        first = _FIRST_SCALE if dynamic else 1.0
        self.value = torch.full((), first, dtype=torch.float64, device=device)
        self.calm_steps = torch.zeros((), dtype=torch.int64, device=device)

    def update(self, good: Tensor, overflow: Tensor) -> Tensor:
        """After a step. Returns whether there was an overflow that a lower scale may cure."""
        if not self.dynamic:
            return torch.zeros_like(overflow)
        lower = overflow & (self.value > 1)
        self.calm_steps.add_(good).mul_(~overflow)
        grow = self.calm_steps >= _STEPS_TO_GROW
        self.calm_steps.mul_(~grow)
        self.value.mul_((1 + grow) / (1 + lower))
        return lower
