"""All of a rank's experts as one autograd function over the Triton kernels."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.profiler import record_function

from meshmoe.models.kernels.activations import GLU
from meshmoe.models.kernels.fp8.matmul import Fp8Matmul
from meshmoe.models.kernels.matmul import STANDARD_MATMUL, Matmul
from meshmoe.models.kernels.triton.fp8_experts import Fp8Gemms
from meshmoe.models.kernels.triton.glu import glu, glu_backward
from meshmoe.models.kernels.triton.matmul import grouped_matmul, grouped_wgrad
from meshmoe.models.kernels.triton.permute import unpermute
from meshmoe.models.kernels.triton.sort import ExpertRows, sort_by_expert
from meshmoe.models.kernels.triton.tiles import Schedule
from meshmoe.models.kernels.wgrad import GradientSum, WeightGradients

_MIN_COLUMNS = 16  # of a matmul's operand


class Gemms(NamedTuple):
    """The experts' forward GEMMs and dgrads in the compute precision, with the GLU fused in."""

    activation: str
    schedule: Schedule

    def up(
        self,
        tokens: Tensor,
        weights: Tensor,
        w_in: Tensor,
        b_in: Tensor | None,
        rows: ExpertRows,
        needs: tuple[bool, bool],
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the up-projection, and its GLU times the routing weights, as `needs` says."""
        num_rows, (_, parts, width, _) = len(rows.slot_of_row), w_in.shape
        hidden = tokens.new_empty(num_rows, parts * width) if needs[0] else None
        active = tokens.new_empty(num_rows, width) if needs[1] else None
        glu(tokens, weights, w_in, b_in, rows, self.schedule, self.activation, hidden, active)
        return hidden, active

    def down(self, active: Any, w_out: Tensor, rows: ExpertRows) -> Tensor:
        return grouped_matmul(active, w_out, rows, self.schedule, transposed=True)

    def down_backward(
        self, grad: Tensor, weights: Tensor, w_out: Tensor, hidden: Tensor, rows: ExpertRows
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of `hidden` and of the routing weights, and `active` again."""
        return glu_backward(grad, weights, w_out, hidden, rows, self.schedule, self.activation)

    def up_dgrad(self, grad_hidden: Tensor, w_in: Tensor, rows: ExpertRows) -> Tensor:
        return grouped_matmul(
            grad_hidden, w_in.flatten(1, 2), rows, self.schedule, transposed=False
        )


class _Call(NamedTuple):
    """The arguments that need no gradient."""

    gemms: Gemms | Fp8Gemms
    schedule: Schedule
    gradients: WeightGradients
    sums: tuple[GradientSum | None, GradientSum | None]  # of w_in and of w_out
    needs_backward: bool
    needs_output: bool


def _wgrads(
    call: _Call, rows: ExpertRows, shapes: list[torch.Size], *operands: tuple[Tensor, Tensor] | None
) -> list[Tensor | None]:
    """Return the gradients of w_in and w_out, each if its operands are given.

    One that has a running fp32 sum is added to that in the epilogue, and is returned as None.
    """
    gradients: list[Tensor | None] = [None, None]
    for index, (pair, shape, running) in enumerate(zip(operands, shapes, call.sums, strict=True)):
        if pair is None:
            continue
        if running is None:
            out = gradients[index] = pair[0].new_empty(shape)
        else:
            out = running.total
        grouped_wgrad(
            out.view(shape[0], -1, shape[-1]),
            *pair,
            rows,
            call.schedule,
            tokens_left=index == 1,
            accumulate=running is not None and not running.claim(),
        )
    return gradients


def _bias_grad(
    call: _Call, rows: ExpertRows, grad_hidden: Tensor, shape: tuple[int, int]
) -> Tensor:
    """Sum each expert's rows, as a wgrad for tokens of ones. `shape` is (experts, tokens)."""
    sums = grad_hidden.new_empty(shape[0], grad_hidden.shape[1], _MIN_COLUMNS)
    ones = grad_hidden.new_ones(shape[1], _MIN_COLUMNS)
    grouped_wgrad(sums, ones, grad_hidden, rows, call.schedule, tokens_left=False, accumulate=False)
    return sums[..., 0]


class _TritonExperts(torch.autograd.Function):
    """Saves only its inputs, the row indices and the up-projection for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        weights: Tensor,
        w_in: Tensor,
        w_out: Tensor,
        b_in: Tensor | None,
        rows: ExpertRows,
        call: _Call,
    ) -> Tensor:
        needs = call.needs_backward, call.needs_output
        hidden, active = call.gemms.up(tokens, weights, w_in, b_in, rows, needs)
        ctx.call = call
        ctx.save_for_backward(tokens, weights, w_in, w_out, hidden, *rows)
        if active is None:
            return torch.empty_like(tokens)
        results = call.gemms.down(active, w_out, rows)
        del active
        with record_function("combine"):
            return unpermute(results, rows.row_of_slot)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weights, w_in, w_out, hidden, *indices = ctx.saved_tensors
        call, rows, grad = ctx.call, ExpertRows(*indices), grad.contiguous()
        needs_dgrad, _, needs_wgrad_in, needs_wgrad_out = ctx.needs_input_grad[:4]
        grad_hidden, grad_weights, active = call.gemms.down_backward(
            grad, weights, w_out, hidden, rows
        )
        operands = (
            (tokens, grad_hidden) if needs_wgrad_in else None,
            (grad, active) if needs_wgrad_out else None,
        )
        wgrads = call.gradients(partial(_wgrads, call, rows, [w_in.shape, w_out.shape], *operands))
        del active, operands
        grad_tokens = grad_b_in = None
        if ctx.needs_input_grad[4]:
            grad_b_in = _bias_grad(call, rows, grad_hidden, (len(w_in), len(tokens)))
        if needs_dgrad:
            grad_rows = call.gemms.up_dgrad(grad_hidden, w_in, rows)
            del grad_hidden
            with record_function("dispatch"):
                grad_tokens = unpermute(grad_rows, rows.row_of_slot)
        return grad_tokens, grad_weights, *wgrads, grad_b_in, None, None


def triton_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    num_pairs: int | None,
    w_in: Tensor,
    w_out: Tensor,
    activation: str,
    matmul: Matmul = STANDARD_MATMUL,
    needs_output: bool = True,
    b_in: Tensor | None = None,
    *,
    out_matmul: Matmul | None = None,
    allow_tma: bool = True,
) -> Tensor:
    """Run tokens [T, H] through w_in [E, 1 or 2, W, H] and w_out [E, H, W]. T > 0.

    `num_pairs` counts the ids that are not -1, and is not 0. With None, the buffers have room for
    all T x K pairs, but only the routed ones are computed.
    """
    if tokens.dtype == torch.float64 or not tokens.dtype == w_in.dtype == w_out.dtype:
        raise TypeError(
            "the Triton kernels need tokens and matrices all in fp32, all in fp16 or all in bf16, "
            f"not {tokens.dtype}, {w_in.dtype} and {w_out.dtype}"
        )
    inputs = [tensor.contiguous() for tensor in (tokens, weights, w_in, w_out)]
    w_in, w_out = inputs[2:]
    biases = [] if b_in is None else [b_in := b_in.flatten(1).contiguous()]
    schedule = Schedule.choose(w_in, w_out, allow_tma=allow_tma)
    gemms: Gemms | Fp8Gemms = Gemms(activation, schedule)
    if isinstance(matmul, Fp8Matmul) and isinstance(out_matmul, Fp8Matmul):
        gemms = Fp8Gemms(GLU(activation, w_in.shape[1]), w_in.shape[2], matmul, out_matmul)
    call = _Call(
        gemms,
        schedule,
        WeightGradients(matmul.deferred, w_in, w_out),
        (GradientSum.of(w_in), GradientSum.of(w_out)),
        torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *biases)),
        needs_output,
    )
    max_pairs = expert_ids.numel() if num_pairs is None else num_pairs
    with record_function("dispatch"):
        rows = sort_by_expert(expert_ids, len(w_in), max_pairs, call.schedule.tiles.glu.m)
    return _TritonExperts.apply(*inputs, b_in, rows, call)
