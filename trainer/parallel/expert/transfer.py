"""A collective that runs beside computation, in the forward pass and again in the backward pass.

Starting it and waiting for it are two autograd nodes. Autograd runs nodes last-made first, so the
wait's backward starts the gradient's journey, the start's backward waits for it, and whatever ran
in between runs in between again. That order is the same on every rank.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Starts a collective on a contiguous tensor. Returns the result's buffer, and the work to wait on.
Collective = Callable[[Tensor], tuple[Tensor, Any]]


class _Flight:
    def start(self, collective: Collective, tensor: Tensor) -> Tensor:
        """Returns an empty tensor, which is the graph's edge between the two nodes."""
        self._pending = collective(tensor.detach().contiguous())
        return tensor.new_empty(0)

    def land(self) -> Tensor:
        result, work = self._pending
        del self._pending
        work.wait()
        return result


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, flight: _Flight, there: Collective) -> Tensor:
        ctx.flight = flight
        return flight.start(there, tensor)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.flight.land(), None, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edge: Tensor, flight: _Flight, back: Collective) -> Tensor:
        ctx.flight, ctx.back = flight, back
        return flight.land()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.flight.start(ctx.back, grad), None, None


class Transfer:
    """Starts `there` on a tensor. `back` is its transpose, which carries the gradient."""

    def __init__(self, tensor: Tensor, there: Collective, back: Collective) -> None:
        self._flight, self._back = _Flight(), back
        self._edge = _Start.apply(tensor, self._flight, there)

    def wait(self) -> Tensor:
        return _Wait.apply(self._edge, self._flight, self._back)
