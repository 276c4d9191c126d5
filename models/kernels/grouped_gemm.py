"""A rank's experts as one autograd function over grouped GEMMs. This is the GPU's path.

It is the dropless MoE of MegaBlocks (Gale et al., 2022): permute the tokens into rows sorted by
expert, run the up-projection, the GLU and the down-projection on all rows, and unpermute. The
group sizes stay on the device, so the host never waits for them.

The profiler counts this local permute and unpermute as "dispatch" and "combine". Sending tokens to
other ranks is the job of `meshmoe.trainer.parallel.expert`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.profiler import record_function

from meshmoe.models.kernels.activations import GLU
from meshmoe.models.kernels.matmul import STANDARD_MATMUL, Matmul
from meshmoe.models.kernels.permute import ExpertPermutation, sort_pairs
from meshmoe.models.kernels.wgrad import WeightGradients

_STRIDE_BYTES = 16  # grouped_mm needs strides that are multiples of this


class _Call(NamedTuple):
    """The arguments that need no gradient."""

    permutation: ExpertPermutation
    tokens_per_expert: Tensor  # [E]
    offsets: Tensor  # [E], int32. The last is the row count: grouped_mm writes no row past it.
    glu: GLU
    matmul: Matmul
    out_matmul: Matmul
    gradients: WeightGradients

    def wgrad(self, grad: Tensor, x: Tensor, shape: torch.Size) -> Tensor:
        # Nothing promises that the kernel writes the matrix of an expert with no rows.
        wgrad = self.matmul.wgrad(grad, x, self.offsets)
        return wgrad.masked_fill_((self.tokens_per_expert == 0)[:, None, None], 0).view(shape)

    def bias_grad(self, grad: Tensor) -> Tensor:
        """Sum each expert's rows, as a wgrad for inputs of ones: a scatter would need atomics."""
        ones = grad.new_ones(len(grad), _STRIDE_BYTES // grad.element_size())
        sums = STANDARD_MATMUL.wgrad(grad, ones, self.offsets)[..., 0]
        return sums.where((self.tokens_per_expert > 0)[:, None], 0)


class _GroupedExperts(torch.autograd.Function):
    """Saves only its inputs and the up-projection's output for the backward pass.

    The routing weights scale the down-projection's input, so its output need not be saved.
    """

    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        weights: Tensor,
        w_in: Tensor,
        w_out: Tensor,
        b_in: Tensor | None,
        call: _Call,
        needs_output: bool,
    ) -> Tensor:
        permutation, matmul, offsets = call.permutation, call.matmul, call.offsets
        row_weights = permutation.row_weights(weights).to(tokens.dtype)
        with record_function("dispatch"):
            rows = permutation.permute(tokens)
        hidden = matmul.forward(rows, w_in.flatten(1, 2), offsets)
        del rows
        if b_in is not None:
            hidden += b_in.repeat_interleave(call.tokens_per_expert, 0, output_size=len(hidden))
        ctx.call = call
        ctx.save_for_backward(tokens, weights, w_in, w_out, hidden)
        if not needs_output:
            return torch.empty_like(tokens)
        active = call.glu.forward(hidden).mul_(row_weights)
        out_rows = call.out_matmul.forward(active, w_out, offsets)
        del active
        with record_function("combine"):
            return permutation.unpermute(out_rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weights, w_in, w_out, hidden = ctx.saved_tensors
        call: _Call = ctx.call
        permutation, matmul, offsets = call.permutation, call.matmul, call.offsets
        in_shape, out_shape = w_in.shape, w_out.shape

        row_weights = permutation.row_weights(weights).to(tokens.dtype)
        with record_function("combine"):
            grad_rows = permutation.permute(grad)
        active, activated_gate = call.glu.forward_with_gate(hidden)
        grad_active = call.out_matmul.dgrad(grad_rows, w_out, offsets)
        grad_row_weights = torch.sum(grad_active * active, 1, dtype=weights.dtype)
        grad_hidden = call.glu.backward(grad_active.mul_(row_weights), hidden, activated_gate)
        grad_b_in = call.bias_grad(grad_hidden) if ctx.needs_input_grad[4] else None
        if call.gradients.wanted:
            active.mul_(row_weights)

        def wgrad_in(grad_hidden: Tensor) -> Tensor:
            with record_function("dispatch"):
                rows = permutation.permute(tokens)
            return call.wgrad(grad_hidden, rows, in_shape)

        def deferred_wgrads(active: Tensor, grad_hidden: Tensor) -> tuple[Tensor, Tensor]:
            # Permuting `grad` again costs less than keeping its K times larger permuted copy.
            grad_w_out = call.wgrad(permutation.permute(grad), active, out_shape)
            return wgrad_in(grad_hidden), grad_w_out

        wgrads: Sequence[Tensor | None]
        if call.gradients.now:
            grad_w_out = call.wgrad(grad_rows, active, out_shape)
            del grad_rows, active, activated_gate, grad_active
            wgrads = wgrad_in(grad_hidden), grad_w_out
        else:
            wgrads = call.gradients(partial(deferred_wgrads, active, grad_hidden))
            del grad_rows, active, activated_gate, grad_active

        grad_rows = matmul.dgrad(grad_hidden, w_in.flatten(1, 2), offsets)
        del grad_hidden
        with record_function("dispatch"):
            grad_tokens = permutation.unpermute(grad_rows)
        grad_weights = permutation.slot_values(grad_row_weights, weights)
        return grad_tokens, grad_weights, *wgrads, grad_b_in, None, None


def alignment_padding(tokens: Tensor, w_out: Tensor) -> tuple[int, int]:
    """Return the elements that `grouped_experts` adds to the hidden size, and to the width."""
    alignment = _STRIDE_BYTES // tokens.element_size()
    return -w_out.shape[1] % alignment, -w_out.shape[2] % alignment


def grouped_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    num_pairs: int,
    w_in: Tensor,
    w_out: Tensor,
    activation: str,
    matmul: Matmul,
    needs_output: bool,
    b_in: Tensor | None = None,
    *,
    out_matmul: Matmul | None = None,
) -> Tensor:
    """Run tokens [T, H] through w_in [E, 1 or 2, W, H] and w_out [E, H, W]. `num_pairs` > 0."""
    hidden_size = w_out.shape[1]
    pad_hidden, pad_width = alignment_padding(tokens, w_out)
    if pad_hidden or pad_width:
        tokens = F.pad(tokens, (0, pad_hidden))
        w_in = F.pad(w_in, (0, pad_hidden, 0, pad_width))
        w_out = F.pad(w_out, (0, pad_width, 0, pad_hidden))
    if b_in is not None:
        b_in = F.pad(b_in, (0, pad_width)).flatten(1)
    with record_function("dispatch"):
        pairs = sort_pairs(expert_ids, num_pairs, len(w_in))
        offsets = pairs.tokens_per_expert.cumsum(0, dtype=torch.int32)
        permutation = pairs.permutation()
    glu, gradients = GLU(activation, w_in.shape[1]), WeightGradients(matmul.deferred, w_in, w_out)
    call = _Call(
        permutation, pairs.tokens_per_expert, offsets, glu, matmul, out_matmul or matmul, gradients
    )
    del pairs
    out = _GroupedExperts.apply(tokens, weights, w_in, w_out, b_in, call, needs_output)
    return out[:, :hidden_size].contiguous() if pad_hidden else out
