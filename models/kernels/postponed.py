"""Weights' gradients that a backward pass leaves for later: no earlier layer waits for them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# One for each weight. None where it went straight to the weight's running sum.
Gradients = Callable[[], Sequence[Tensor | None]]


class Postponed:
    def __init__(self) -> None:
        self._waiting: list[tuple[Sequence[Tensor], Gradients]] = []

    def add(self, weights: Sequence[Tensor], gradients: Gradients) -> None:
        self._waiting.append((weights, gradients))

    def take(self) -> Callable[[], None]:
        """All that has been added, as one piece of work."""
        waiting, self._waiting = self._waiting, []

        @torch.no_grad()
        def finish() -> None:
            while waiting:
                weights, gradients = waiting.pop()
                for weight, gradient in zip(weights, gradients(), strict=True):
                    if gradient is not None and weight.requires_grad:
                        weight.backward(gradient)

        return finish


class WeightGradients:
    """Made in a kernel's forward pass. Its backward pass calls it for what to give autograd."""

    def __init__(self, postponed: Postponed | None, *weights: Tensor) -> None:
        self._postponed, self._count = postponed, len(weights)
        self.wanted = any(weight.requires_grad for weight in weights)
        self._weights = weights if postponed is not None else ()

    @property
    def now(self) -> bool:
        return self.wanted and self._postponed is None

    def __call__(self, gradients: Gradients) -> Sequence[Tensor | None]:
        if self.now:
            return gradients()
        if self.wanted and self._postponed is not None:
            self._postponed.add(self._weights, gradients)
        return [None] * self._count
