"""Where and when weight gradients (wgrads) are computed.

A `GradientSum` lets a kernel accumulate its wgrad straight into the step's fp32 gradient, like
Megatron's gradient accumulation fusion. `DeferredWgrads` holds wgrads back: no earlier layer
depends on them, so a zero-bubble pipeline schedule (Qi et al., 2023) runs them in its bubbles.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_CPU_CHUNK = 1 << 17  # elements
_ATTRIBUTE = "gradient_sum"


def _add(total: Tensor, grad: Tensor) -> None:
    if not total.is_cpu or total.dtype == grad.dtype:
        total += grad
        return
    # On a CPU, torch first upcasts all of `grad` into a temporary. A chunk's stays in cache.
    chunks = total.view(-1).split(_CPU_CHUNK), grad.reshape(-1).split(_CPU_CHUNK)
    for total_chunk, grad_chunk in zip(*chunks, strict=True):
        total_chunk += grad_chunk


def accumulate_matmul(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """Add left @ right to `total`. The `first` term overwrites it instead."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
    elif first:
        total.copy_(left @ right)
    else:
        _add(total, left @ right)


class GradientSum:
    """A weight's gradient over a step, in an fp32 buffer that is allocated once.

    A kernel that finds one on its weight may accumulate into `total` and return no gradient to
    autograd. Gradients that do go through autograd are added by a hook.
    """

    def __init__(self, total: Tensor) -> None:
        self.total = total
        self._stale = True

    def attach(self, weight: Tensor) -> None:
        """Collect this weight's gradients. A view or a cast of it does not carry the sum."""
        setattr(weight, _ATTRIBUTE, self)
        weight.register_post_accumulate_grad_hook(self._accumulate)

    @staticmethod
    def of(weight: Tensor) -> "GradientSum | None":
        """Return the sum that is attached to `weight`, if any."""
        return getattr(weight, _ATTRIBUTE, None)

    def restart(self) -> None:
        """Begin a new step. Its first term overwrites the buffer, which saves zeroing it."""
        self._stale = True

    def claim(self) -> bool:
        """Announce a write to all of `total`, and return whether it is the step's first."""
        first, self._stale = self._stale, False
        return first

    def _accumulate(self, weight: Tensor) -> None:
        if weight.grad is None:
            return
        if self.claim():
            self.total.copy_(weight.grad)
        else:
            _add(self.total, weight.grad)
        weight.grad = None


# Computes a gradient for each weight, or None where it went straight to the `GradientSum`.
ComputeWgrads = Callable[[], Sequence[Tensor | None]]


class DeferredWgrads:
    """A pipeline stage's queue of wgrads that its backward passes have left for later."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Sequence[Tensor], ComputeWgrads]] = []

    def add(self, weights: Sequence[Tensor], compute: ComputeWgrads) -> None:
        self._waiting.append((weights, compute))

    def take(self) -> Callable[[], None]:
        """Empty the queue, and return a function that computes and accumulates what it held."""
        waiting, self._waiting = self._waiting, []

        @torch.no_grad()
        def finish() -> None:
            while waiting:
                weights, compute = waiting.pop()
                for weight, gradient in zip(weights, compute(), strict=True):
                    if gradient is not None and weight.requires_grad:
                        weight.backward(gradient)

        return finish


class WeightGradients:
    """Computes one kernel call's wgrads now, defers them, or skips them if the weights are frozen.

    An autograd function makes one in its forward pass, and calls it in its backward pass.
    """

    def __init__(self, deferred: DeferredWgrads | None, *weights: Tensor) -> None:
        self._deferred, self._count = deferred, len(weights)
        self.wanted = any(weight.requires_grad for weight in weights)
        self._weights = weights if deferred is not None else ()

    @property
    def now(self) -> bool:
        """Whether the backward pass itself computes them."""
        return self.wanted and self._deferred is None

    def __call__(self, compute: ComputeWgrads) -> Sequence[Tensor | None]:
        """Return the gradients to hand to autograd."""
        if self.now:
            return compute()
        if self.wanted and self._deferred is not None:
            self._deferred.add(self._weights, compute)
        return [None] * self._count
