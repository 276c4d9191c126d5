"""Keeps fp16 gradients between underflow and overflow."""

from dataclasses import dataclass

_FIRST_SCALE = 2.0**16
_STEPS_TO_GROW = 1000


@dataclass
class LossScale:
    """Halves on an overflow and doubles after a calm stretch. All ranks see the same overflows."""

    dynamic: bool
    value: float = 1.0
    calm_steps: int = 0

    @classmethod
    def start(cls, *, dynamic: bool) -> "LossScale":
        return cls(dynamic, _FIRST_SCALE if dynamic else 1.0)

    def back_off(self) -> bool:
        """After an overflow. False when the scale cannot be what is wrong."""
        self.calm_steps = 0
        if self.value <= 1:
            return False
        self.value /= 2
        return True

    def advance(self) -> None:
        """After a good step."""
        self.calm_steps += 1
        if self.dynamic and self.calm_steps >= _STEPS_TO_GROW:
            self.value, self.calm_steps = self.value * 2, 0
