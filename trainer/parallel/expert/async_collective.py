"""A collective that overlaps computation, in the forward pass and again in the backward pass.

Starting it and waiting for it are two autograd nodes. Autograd runs nodes in the reverse of the
order of their creation. So the wait's backward starts the gradient's collective, the start's
backward waits for it, and what ran in between does so again, in the same order on every rank.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshmoe.models.kernels.fp8 import precast
from meshmoe.models.kernels.fp8.cast import E4M3, PLAIN, Fp8, Fp8Cast
from meshmoe.models.recomputation import recompute_trigger

Wait = Callable[[], Tensor]  # waits for a collective, and returns its result
Collective = Callable[[Tensor], Wait]  # starts one on a contiguous tensor


def waiting(result: Tensor, work: Any) -> Wait:
    """Return a `Wait` for the buffer that a c10d `work` fills."""

    def wait() -> Tensor:
        work.wait()
        return result

    return wait


def in_fp8(collective: Collective, cast: Fp8Cast | None) -> Collective:
    """Make a collective that only copies rows send them as FP8 codes and their scales."""
    if cast is None:
        return collective

    def start(rows: Tensor) -> Wait:
        (codes, scales), size, dtype = precast.quantized(rows, cast), rows.shape[1], rows.dtype
        wait_for_codes = collective(codes.view(torch.uint8)[:, :size].contiguous())
        wait_for_scales = collective(scales)

        def wait() -> Tensor:
            padded = PLAIN.pad(wait_for_codes(), -1, cast.multiple).view(E4M3)
            return precast.dequantized(Fp8(padded, wait_for_scales()), cast, dtype, size)

        return wait

    return start


class _Pending:
    """The collective that is in flight between the two nodes, in either direction."""

    def start(self, collective: Collective, tensor: Tensor) -> Tensor:
        """Start it, and return an empty tensor: the graph's edge between the two nodes."""
        self._wait = collective(tensor.detach().contiguous())
        return tensor.new_empty(0)

    def wait(self) -> Tensor:
        return vars(self).pop("_wait")()


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, pending: _Pending, collective: Collective) -> Tensor:
        ctx.pending, ctx.recompute = pending, recompute_trigger()
        return pending.start(collective, tensor)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        ctx.recompute()  # it is due anyway, and now overlaps the collective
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
