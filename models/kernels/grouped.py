"""All of a rank's experts as one autograd function: gather, grouped GLU and weighted sum."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.profiler import record_function

from meshmoe.models.kernels import groups as grouping
from meshmoe.models.kernels.activations import Unit
from meshmoe.models.kernels.gradient_sum import GradientSum
from meshmoe.models.kernels.postponed import Postponed, WeightGradients

# grouped_mm wants strides of 16 bytes.
_STRIDE_BYTES = 16


class _GroupedExperts(torch.autograd.Function):
    """Keeps only its inputs and the first product for the backward pass.

    The routing weights multiply the second product's input, so its output need not be kept.
    """

    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        weights: Tensor,
        w_in: Tensor,
        w_out: Tensor,
        groups: grouping.Groups,
        unit: Unit,
        gradients: WeightGradients,
        needs_output: bool,
    ) -> Tensor:
        row_weights = groups.row_weights(weights).to(tokens.dtype)
        first, second = w_in.flatten(1, 2).mT, w_out.mT
        hidden = grouping.Whole(tokens, len(row_weights), first.shape[2])
        results = grouping.Whole(tokens, len(row_weights) if needs_output else 0, second.shape[2])

        def compute(block: grouping.Block) -> None:
            with record_function("dispatch"):
                rows = groups.permute(tokens, block)
            own = block.product_into(hidden, rows, first)
            del rows
            if needs_output:
                block.product_into(results, unit.plain(own).mul_(row_weights[block.rows]), second)

        groups.for_each_block(compute)
        ctx.groups, ctx.unit, ctx.gradients = groups, unit, gradients
        ctx.sums = GradientSum.of(w_in), GradientSum.of(w_out)
        ctx.save_for_backward(tokens, weights, w_in, w_out, hidden.tensor)
        if not needs_output:
            return torch.empty_like(tokens)
        with record_function("combine"):
            return groups.row_map.unpermute(results.tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weights, w_in, w_out, hidden = ctx.saved_tensors
        groups: grouping.Groups = ctx.groups
        row_weights = groups.row_weights(weights).to(tokens.dtype)
        first, per_row = w_in.flatten(1, 2), weights.new_empty(len(hidden))
        results = grouping.Whole(tokens, len(hidden), tokens.shape[1])
        sums = ctx.sums
        kept: dict[int, tuple[Tensor, Tensor]] = {}

        def start() -> list[grouping.MatrixGradient]:
            return list(map(grouping.MatrixGradient, (w_in, w_out), sums))

        totals = start() if ctx.gradients.now else []

        def by_w_in(block: grouping.Block, grad_hidden: Tensor) -> None:
            with record_function("dispatch"):
                rows = groups.permute(tokens, block)
            block.outer_into(totals[0], grad_hidden, rows)

        def catch_up(block: grouping.Block) -> None:
            active, grad_hidden = kept.pop(id(block))
            block.outer_into(totals[1], groups.permute(grad, block), active)
            by_w_in(block, grad_hidden)

        def by_matrices() -> list[Tensor | None]:
            if not totals:
                totals.extend(start())
                groups.for_each_block(catch_up)
            return [total.result for total in totals]

        def compute(block: grouping.Block) -> None:
            with record_function("combine"):
                rows = groups.permute(grad, block)
            own, scale = hidden[block.rows], row_weights[block.rows]
            active, opened = ctx.unit.with_opened_gate(own)
            grad_active = block.product(rows, w_out)
            torch.sum(grad_active * active, 1, dtype=weights.dtype, out=per_row[block.rows])
            grad_hidden = ctx.unit.backward(grad_active.mul_(scale), own, opened)
            if totals:
                block.outer_into(totals[1], rows, active.mul_(scale))
                del rows, active, opened, grad_active
                by_w_in(block, grad_hidden)
            elif ctx.gradients.wanted:
                kept[id(block)] = active.mul_(scale), grad_hidden
            block.product_into(results, grad_hidden, first)

        groups.for_each_block(compute)
        with record_function("dispatch"):
            grad_tokens = groups.row_map.unpermute(results.tensor)
        grad_weights = weights.new_zeros(weights.numel())
        grad_weights.index_copy_(0, groups.slots, per_row[groups.rows])
        grad_weights = grad_weights.view(weights.shape)
        return grad_tokens, grad_weights, *ctx.gradients(by_matrices), None, None, None, None


def padding(tokens: Tensor, w_out: Tensor) -> tuple[int, int]:
    """What the device's grouped product needs added to the hidden size, and to the width."""
    align = 1 if grouping.in_blocks(tokens.device) else _STRIDE_BYTES // tokens.element_size()
    return -w_out.shape[1] % align, -w_out.shape[2] % align


def grouped_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    num_pairs: int,
    w_in: Tensor,
    w_out: Tensor,
    activation: str,
    postponed: Postponed | None = None,
    needs_output: bool = True,
) -> Tensor:
    """[T, H] -> [T, H] through w_in [E, 1 or 2, W, H] and w_out [E, H, W]. Needs a pair."""
    hidden_size, (more_hidden, more_width) = w_out.shape[1], padding(tokens, w_out)
    if more_hidden or more_width:
        tokens = F.pad(tokens, (0, more_hidden))
        w_in = F.pad(w_in, (0, more_hidden, 0, more_width))
        w_out = F.pad(w_out, (0, more_width, 0, more_hidden))
    with record_function("dispatch"):
        groups = grouping.sort_by_expert(expert_ids, num_pairs, w_in.flatten(1, 2))
    unit = Unit(activation, w_in.shape[1])
    gradients = WeightGradients(postponed, w_in, w_out)
    out = _GroupedExperts.apply(tokens, weights, w_in, w_out, groups, unit, gradients, needs_output)
    return out[:, :hidden_size].contiguous() if more_hidden else out
