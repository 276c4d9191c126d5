"""All of a rank's experts as grouped matrix products: gather, GLU and weighted sum in one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from models.kernels.activations import ACTIVATIONS, Activation
from models.kernels.rows import RowMap

# The CPU compiles a 16-bit product anew for each shape, so row counts are made to repeat.
_CPU_ROW_MULTIPLE = 32
# grouped_mm wants strides of 16 bytes.
_STRIDE_BYTES = 16


@dataclass(frozen=True)
class _Groups:
    """The (token, expert) pairs, as R rows sorted by expert."""

    row_map: RowMap
    slots: Tensor  # each pair's place in the flattened [T, K]
    rows: Tensor  # each pair's row
    sizes: Tensor  # [E]
    ends: Tensor  # [E], int32; the last is R, as grouped_mm leaves later rows unwritten

    def row_weights(self, weights: Tensor) -> Tensor:
        """[T, K] -> [R, 1], zero on padding rows."""
        padded = weights.new_zeros(len(self.row_map.token_of_row))
        return padded.index_copy_(0, self.rows, weights.flatten()[self.slots])[:, None]

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """[R, a] x [E, a, b] -> [R, b]"""
        return F.grouped_mm(rows, matrices, offs=self.ends)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """[R, a] and [R, b] -> [E, a, b]"""
        sums = F.grouped_mm(left.T, right, offs=self.ends)
        if sums.is_cpu:
            return sums
        # Nothing promises that an accelerator's kernel writes the block of an empty group.
        return sums.masked_fill_((self.sizes == 0)[:, None, None], 0)


def _sort_by_expert(expert_ids: Tensor, num_experts: int, num_pairs: int, multiple: int) -> _Groups:
    used = expert_ids >= 0
    experts, slots = expert_ids.where(used, num_experts).flatten().sort(stable=True)
    experts, slots = experts[:num_pairs], slots[:num_pairs]
    bounds = torch.searchsorted(experts, torch.arange(num_experts + 1, device=experts.device))
    sizes = bounds.diff()
    rows = torch.arange(num_pairs, device=experts.device)
    token_of_row = slots // expert_ids.shape[1]
    if multiple > 1:
        # A padding row copies token 0 with weight 0: finite, and it adds nothing to any gradient.
        padding = -sizes % multiple
        rows += (padding.cumsum(0) - padding)[experts]
        sizes = sizes + padding
        token_of_row = rows.new_zeros(int(sizes.sum())).index_copy_(0, rows, token_of_row)
    row_map = RowMap.of(used, slots, rows, token_of_row)
    return _Groups(row_map, slots, rows, sizes, sizes.cumsum(0, dtype=torch.int32))


class _GroupedExperts(torch.autograd.Function):
    """Keeps only the tokens and the first product for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        weights: Tensor,
        w_in: Tensor,
        w_out: Tensor,
        groups: _Groups,
        activation: Activation,
    ) -> Tensor:
        hidden = groups.product(groups.row_map.spread(tokens), w_in.flatten(1, 2).mT)
        gate, *up = hidden.chunk(w_in.shape[1], dim=1)  # plain experts have no second part
        active = activation.forward(gate)
        for factor in (*up, groups.row_weights(weights).to(tokens.dtype)):
            active.mul_(factor)
        ctx.groups, ctx.activation = groups, activation
        ctx.save_for_backward(tokens, weights, w_in, w_out, hidden)
        return groups.row_map.collect(groups.product(active, w_out.mT))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weights, w_in, w_out, hidden = ctx.saved_tensors
        groups: _Groups = ctx.groups
        row_weights = groups.row_weights(weights).to(tokens.dtype)
        gate, *up = hidden.chunk(w_in.shape[1], dim=1)
        opened = ctx.activation.forward(gate)
        active = opened * up[0] if up else opened

        grad_rows = groups.row_map.spread(grad)
        grad_active = groups.product(grad_rows, w_out)
        per_row = (grad_active * active).sum(1, dtype=weights.dtype)
        grad_weights = weights.new_zeros(weights.numel())
        grad_weights.index_copy_(0, groups.slots, per_row[groups.rows])
        grad_w_out = groups.outer(grad_rows, active.mul_(row_weights))
        del grad_rows, active

        grad_active.mul_(row_weights)
        grad_hidden = ctx.activation.backward(grad_active * up[0] if up else grad_active, gate)
        if up:
            grad_hidden = torch.cat([grad_hidden, grad_active.mul_(opened)], dim=1)
        grad_w_in = groups.outer(grad_hidden, groups.row_map.spread(tokens)).view(w_in.shape)
        grad_tokens = groups.row_map.collect(groups.product(grad_hidden, w_in.flatten(1, 2)))
        return grad_tokens, grad_weights.view(weights.shape), grad_w_in, grad_w_out, None, None


def grouped_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    num_pairs: int,
    w_in: Tensor,
    w_out: Tensor,
    activation: str,
) -> Tensor:
    """[T, H] -> [T, H] through w_in [E, 1 or 2, W, H] and w_out [E, H, W]. Needs a pair."""
    num_experts, hidden_size, width = w_out.shape
    align = _STRIDE_BYTES // tokens.element_size()
    more_hidden, more_width = -hidden_size % align, -width % align
    if more_hidden or more_width:
        tokens = F.pad(tokens, (0, more_hidden))
        w_in = F.pad(w_in, (0, more_hidden, 0, more_width))
        w_out = F.pad(w_out, (0, more_width, 0, more_hidden))
    multiple = _CPU_ROW_MULTIPLE if tokens.is_cpu and tokens.element_size() == 2 else 1
    groups = _sort_by_expert(expert_ids, num_experts, num_pairs, multiple)
    out = _GroupedExperts.apply(tokens, weights, w_in, w_out, groups, ACTIVATIONS[activation])
    return out[:, :hidden_size].contiguous() if more_hidden else out
