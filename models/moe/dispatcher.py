"""The dispatcher interface: how tokens reach their experts, and how the outputs come back.

This file has the dispatcher of a rank that holds every expert. Those of expert parallelism are in
`meshmoe.trainer.parallel.expert`, where `alltoall.py` is the default.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from meshmoe.models.kernels.fp8 import precast
from meshmoe.models.kernels.fp8.cast import Fp8Cast
from meshmoe.models.moe.backends import Backend, Matrices, Routing

Dispatched = TypeVar("Dispatched")
Computed = TypeVar("Computed")

SharedExperts = Callable[[Tensor], Tensor]  # [T, H] -> [T, H]


class Dispatcher(ABC, Generic[Dispatched, Computed]):
    """Three phases, each of which returns a handle for the next.

    Communication may be in flight between two phases, and the caller may do other work then. Every
    rank of the expert group must run every phase, even with no tokens.
    """

    is_asynchronous = False  # whether `dispatch` returns while its communication is in flight
    fp8: Fp8Cast | None = None

    def send_in_fp8(self, cast: Fp8Cast) -> None:
        """Send the experts their tokens, and the gradient of their output, in FP8."""
        self.fp8 = cast

    @abstractmethod
    def dispatch(self, tokens: Tensor, routing: Routing, num_local_experts: int) -> Dispatched:
        """Start sending tokens [T, H] to the ranks that hold their experts. The ids are global."""

    @abstractmethod
    def compute(self, dispatched: Dispatched, matrices: Matrices, backend: Backend) -> Computed:
        """Run the local experts on the tokens that arrive, and start sending the outputs back."""

    @abstractmethod
    def combine(self, computed: Computed) -> Tensor:
        """Return the weighted sum of each token's expert outputs, [T, H]."""

    def __call__(
        self,
        tokens: Tensor,
        routing: Routing,
        matrices: Matrices,
        backend: Backend,
        shared: SharedExperts | None,
    ) -> Tensor:
        """Run the three phases, and add the output of the shared experts."""
        dispatched = self.dispatch(tokens, routing, len(matrices.w_out))
        shared_out = None
        if shared is not None and self.is_asynchronous:
            shared_out = shared(tokens)  # overlaps the dispatch
        out = self.combine(self.compute(dispatched, matrices, backend))
        del dispatched
        if shared is not None and not self.is_asynchronous:
            shared_out = shared(tokens)  # after the routed experts' temporaries are freed
        return out if shared_out is None else out + shared_out


class _RoundToFp8(torch.autograd.Function):
    """Rounds either rows or their gradient, and passes the other through."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, cast: Fp8Cast, in_backward: bool) -> Tensor:
        ctx.cast = cast if in_backward else None
        return rows.view_as(rows) if in_backward else precast.rounded(rows, cast)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad if ctx.cast is None else precast.rounded(grad, ctx.cast), None, None


class LocalDispatcher(Dispatcher[tuple[Tensor, Routing], Tensor]):
    """For a rank that holds every expert, so that nothing is sent.

    In FP8 it still rounds what another would send, since the wgrads read those values.
    """

    def dispatch(
        self, tokens: Tensor, routing: Routing, num_local_experts: int
    ) -> tuple[Tensor, Routing]:
        return tokens if self.fp8 is None else _RoundToFp8.apply(tokens, self.fp8, False), routing

    def compute(
        self, dispatched: tuple[Tensor, Routing], matrices: Matrices, backend: Backend
    ) -> Tensor:
        return backend(*dispatched, matrices)

    def combine(self, computed: Tensor) -> Tensor:
        return computed if self.fp8 is None else _RoundToFp8.apply(computed, self.fp8, True)
