"""Backends: stateless functions that run a rank's experts on the tokens that reached it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.kernels.activations import ACTIVATIONS
from meshmoe.models.kernels.gradient_sum import GradientSum
from meshmoe.models.kernels.grouped import grouped_experts, padding
from meshmoe.models.kernels.postponed import Postponed, WeightGradients
from meshmoe.models.recomputation import once


class Routing(NamedTuple):
    expert_ids: Tensor  # [T, K], indices into the matrices at hand; -1 where the expert is not here
    weights: Tensor  # [T, K]
    num_pairs: int | None  # ids that are not -1, where the host knows that without waiting

    def count_pairs(self) -> int:
        return once(self._read_pairs) if self.num_pairs is None else self.num_pairs

    def _read_pairs(self) -> int:
        return int((self.expert_ids >= 0).sum())


class Matrices(NamedTuple):
    w_in: Tensor  # [E, 2, W, H]: gate, then up; or [E, 1, W, H] for plain experts
    w_out: Tensor  # [E, H, W]
    activation: str
    postponed: Postponed | None = None  # where a backend may leave their gradients for later
    needs_output: bool = True  # if not, a backend may skip the down-projection


# tokens [T, H] -> one summed row a token, [T, H]. The result depends on the tokens, the weights and
# both matrices even when it is all zeros: else this rank would skip collectives in the backward.
Backend = Callable[[Tensor, Routing, Matrices], Tensor]


def _one_expert(tokens: Tensor, w_in: Tensor, w_out: Tensor, activation: str) -> Tensor:
    hidden = ACTIVATIONS[activation].forward(F.linear(tokens, w_in[0]))
    if len(w_in) == 2:
        hidden = hidden * F.linear(tokens, w_in[1])
    return F.linear(hidden, w_out)


def reference(tokens: Tensor, routing: Routing, matrices: Matrices) -> Tensor:
    """The reference implementation: one expert after another."""
    out = torch.zeros_like(tokens, dtype=torch.promote_types(tokens.dtype, torch.float32))
    for expert, (w_in, w_out) in enumerate(zip(matrices.w_in, matrices.w_out, strict=True)):
        token, slot = torch.where(routing.expert_ids == expert)
        result = _one_expert(tokens[token], w_in, w_out, matrices.activation).to(out.dtype)
        out = out.index_add(0, token, result * routing.weights[token, slot, None])
    return out.to(tokens.dtype)


class _Idle(torch.autograd.Function):
    """It saves and gives what a busy rank does, so recompute and FSDP keep in step with those."""

    @staticmethod
    def forward(ctx: Any, gradients: WeightGradients, *inputs: Tensor) -> Tensor:
        ctx.gradients, ctx.sums = gradients, [*map(GradientSum.of, inputs[2:])]
        ctx.save_for_backward(*inputs)
        return torch.zeros_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tokens, weights, *matrices), sums = ctx.saved_tensors, ctx.sums

        def by_matrices() -> list[Tensor | None]:
            for running in sums:
                if running is not None and running.claim():
                    running.total.zero_()
            return [None if s else torch.zeros_like(w) for w, s in zip(matrices, sums, strict=True)]

        return None, *map(torch.zeros_like, (tokens, weights)), *ctx.gradients(by_matrices)


def idle(tokens: Tensor, routing: Routing, matrices: Matrices) -> Tensor:
    """For a routing with no pairs: zeros that are connected to the graph."""
    gradients = WeightGradients(matrices.postponed, *matrices[:2])
    return _Idle.apply(gradients, tokens, routing.weights, *matrices[:2])


def fused(tokens: Tensor, routing: Routing, matrices: Matrices) -> Tensor:
    """torch's grouped GEMMs."""
    if any(padding(tokens, matrices.w_out)):  # padded matrices are gone after the backward pass
        matrices = matrices._replace(postponed=None)
    if not (num_pairs := routing.count_pairs()):
        return idle(tokens, routing, matrices)
    return grouped_experts(tokens, routing.expert_ids, routing.weights, num_pairs, *matrices)


def triton(tokens: Tensor, routing: Routing, matrices: Matrices, *, tma: bool = True) -> Tensor:
    """Our own kernels. Triton is not installed everywhere, so it is imported on first use."""
    from meshmoe.models.kernels.triton.experts import triton_experts

    if not len(tokens) or routing.num_pairs == 0:
        return idle(tokens, routing, matrices)
    expert_ids, weights, num_pairs = routing
    return triton_experts(tokens, expert_ids, weights, num_pairs, *matrices, allow_tma=tma)


BACKENDS: dict[str, Backend] = {
    "fused": fused,
    "reference": reference,
    "triton": triton,
    "triton_no_tma": partial(triton, tma=False),
}
