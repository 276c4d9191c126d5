"""A collective that overlaps computation, in the forward pass and again in the backward pass.

Starting it and waiting for it are two autograd nodes. Autograd runs nodes in the reverse of the
order of their creation. So the wait's backward starts the gradient's collective, the start's
backward waits for it, and what ran in between does so again, in the same order on every rank.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Starts a collective on a contiguous tensor. Returns the result's buffer, and the work to wait on.
Collective = Callable[[Tensor], tuple[Tensor, Any]]


class _Pending:
    """The collective that is in flight between the two nodes, in either direction."""

    def start(self, collective: Collective, tensor: Tensor) -> Tensor:
        """Start it, and return an empty tensor: the graph's edge between the two nodes."""
        self._started = collective(tensor.detach().contiguous())
        return tensor.new_empty(0)

    def wait(self) -> Tensor:
        result, work = self._started
        del self._started
        work.wait()
        return result


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, pending: _Pending, collective: Collective) -> Tensor:
        ctx.pending = pending
        return pending.start(collective, tensor)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.pending.wait(), None, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edge: Tensor, pending: _Pending, transpose: Collective) -> Tensor:
        ctx.pending, ctx.transpose = pending, transpose
        return pending.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.pending.start(ctx.transpose, grad), None, None


class AsyncCollective:
    """Starts `collective` on a tensor. Its `transpose` carries the gradient back."""

    def __init__(self, tensor: Tensor, collective: Collective, transpose: Collective) -> None:
        self._pending, self._transpose = _Pending(), transpose
        self._edge = _Start.apply(tensor, self._pending, collective)

    def wait(self) -> Tensor:
        """Return the result. Call it once."""
        return _Wait.apply(self._edge, self._pending, self._transpose)
