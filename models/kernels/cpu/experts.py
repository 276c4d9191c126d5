"""A rank's experts on a CPU: the computation of `grouped_gemm`, in cache-sized blocks.

The rows, sorted by expert, are split into blocks of a few experts. One core takes a block through
the up-projection, the GLU and the down-projection, so what each step writes is still in its cache
for the next. Wgrads are accumulated straight into the weights' `GradientSum`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from meshmoe.models.kernels import rehearsal
from meshmoe.models.kernels.activations import GLU
from meshmoe.models.kernels.cpu.threads import for_each
from meshmoe.models.kernels.matmul import Matmul
from meshmoe.models.kernels.permute import ExpertPermutation, sort_pairs
from meshmoe.models.kernels.sizes import CPU_BLOCK_BYTES, CPU_ROW_MULTIPLE
from meshmoe.models.kernels.wgrad import GradientSum, WeightGradients, accumulate_matmul


class _WgradBuffer:
    """Where the blocks write the gradient of one stack of matrices."""

    def __init__(self, matrices: Tensor, running: GradientSum | None) -> None:
        self.for_autograd: Tensor | None = None
        if running is not None:
            self.total, self.first = running.total, running.claim()
        else:
            self.total, self.first = matrices.new_empty(matrices.shape), True
            self.for_autograd = self.total


@dataclass(frozen=True)
class _Block:
    """Consecutive experts, and their rows."""

    first_expert: int
    sizes: list[int]  # rows for each expert
    rows: slice

    def matmul(
        self, x: Tensor, matrices: Tensor, out: Tensor, biases: Tensor | None = None
    ) -> Tensor:
        """Multiply the block's rows [r, a] by their experts' matrices [E, a, b], into `out`."""
        for expert, expert_x, expert_out in self._by_expert(x, out):
            if not len(expert_x):  # as for most experts, in decoding
                continue
            if biases is None:
                torch.mm(expert_x, matrices[expert], out=expert_out)
            else:
                torch.addmm(biases[expert], expert_x, matrices[expert], out=expert_out)
        return out

    def bias_grad(self, grad: Tensor, out: Tensor) -> None:
        """Write the sum of each expert's rows into `out` [E, b]."""
        for expert, rows in enumerate(grad.split(self.sizes), self.first_expert):
            torch.sum(rows, 0, out=out[expert])

    def wgrad(self, grad: Tensor, x: Tensor, buffer: _WgradBuffer) -> None:
        """Accumulate grad.T @ x for each expert. One with no rows gets zeros."""
        total = buffer.total.view(-1, grad.shape[1], x.shape[1])
        for expert, expert_grad, expert_x in self._by_expert(grad, x):
            accumulate_matmul(total[expert], expert_grad.T, expert_x, first=buffer.first)

    def _by_expert(self, a: Tensor, b: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        experts = range(self.first_expert, self.first_expert + len(self.sizes))
        return zip(experts, a.split(self.sizes), b.split(self.sizes), strict=True)


def _split_into_blocks(sizes: list[int], min_rows: int) -> Iterator[_Block]:
    first = start = stop = 0
    for end, size in enumerate(sizes, 1):
        stop += size
        if stop - start >= min_rows or end == len(sizes):
            yield _Block(first, sizes[first:end], slice(start, stop))
            first, start = end, stop


def sort_into_blocks(
    expert_ids: Tensor, num_pairs: int, in_shape: Sequence[int], element_bytes: int
) -> tuple[ExpertPermutation, list[_Block], list[int]]:
    """Sort the pairs by expert. Return their permutation, the blocks, and each block's cost."""
    num_experts, parts, width, hidden_size = in_shape
    with record_function("dispatch"):
        pairs = sort_pairs(expert_ids, num_pairs, num_experts)
        sizes = rehearsal.counts_to_host(pairs.tokens_per_expert, num_pairs)
        if element_bytes == 2:
            sizes = [size + -size % CPU_ROW_MULTIPLE for size in sizes]
            permutation = pairs.padded_permutation(CPU_ROW_MULTIPLE, sum(sizes))
        else:
            permutation = pairs.permutation()
    min_rows = CPU_BLOCK_BYTES // (max(parts * width, hidden_size) * element_bytes)
    blocks = list(_split_into_blocks(sizes, min_rows))
    return permutation, blocks, [sum(block.sizes) * parts * width * hidden_size for block in blocks]


class _Call(NamedTuple):
    """The arguments that need no gradient."""

    permutation: ExpertPermutation
    blocks: list[_Block]
    costs: list[int]  # multiply-adds in each block's up-projection
    glu: GLU
    gradients: WeightGradients

    def for_each_block(self, work: Callable[[_Block], None]) -> None:
        for_each(work, self.blocks, self.costs)


class _BlockedExperts(torch.autograd.Function):
    """Saves only its inputs and the up-projection's output for the backward pass."""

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
        permutation, up, down = call.permutation, w_in.flatten(1, 2).mT, w_out.mT
        row_weights = permutation.row_weights(weights).to(tokens.dtype)
        hidden = tokens.new_empty(len(row_weights), up.shape[2])
        out_rows = tokens.new_empty(len(row_weights) if needs_output else 0, down.shape[2])

        def forward_block(block: _Block) -> None:
            with record_function("dispatch"):
                rows = permutation.permute(tokens, block.rows)
            block_hidden = block.matmul(rows, up, hidden[block.rows], b_in)
            del rows
            if needs_output:
                active = call.glu.forward(block_hidden).mul_(row_weights[block.rows])
                block.matmul(active, down, out_rows[block.rows])

        call.for_each_block(forward_block)
        ctx.call, ctx.sums = call, (GradientSum.of(w_in), GradientSum.of(w_out))
        ctx.save_for_backward(tokens, weights, w_in, w_out, hidden)
        if not needs_output:
            return torch.empty_like(tokens)
        with record_function("combine"):
            return permutation.unpermute(out_rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weights, w_in, w_out, hidden = ctx.saved_tensors
        call: _Call = ctx.call
        permutation, sums, up = call.permutation, ctx.sums, w_in.flatten(1, 2)
        row_weights = permutation.row_weights(weights).to(tokens.dtype)
        grad_row_weights = weights.new_empty(len(hidden))
        grad_input_rows = tokens.new_empty(len(hidden), tokens.shape[1])
        grad_b_in = up.new_empty(up.shape[:2]) if ctx.needs_input_grad[4] else None
        buffers: list[_WgradBuffer] = []  # of w_in and w_out, once their wgrads are due
        deferred_operands: dict[int, tuple[Tensor, Tensor]] = {}  # by a block's first expert
        if call.gradients.now:
            buffers.extend(map(_WgradBuffer, (w_in, w_out), sums))

        def wgrad_in(block: _Block, grad_hidden: Tensor) -> None:
            with record_function("dispatch"):
                rows = permutation.permute(tokens, block.rows)
            block.wgrad(grad_hidden, rows, buffers[0])

        def backward_block(block: _Block) -> None:
            with record_function("combine"):
                grad_rows = permutation.permute(grad, block.rows)
            block_hidden, scale = hidden[block.rows], row_weights[block.rows]
            active, activated_gate = call.glu.forward_with_gate(block_hidden)
            grad_active = block.matmul(grad_rows, w_out, active.new_empty(active.shape))
            torch.sum(
                grad_active * active, 1, dtype=weights.dtype, out=grad_row_weights[block.rows]
            )
            grad_hidden = call.glu.backward(grad_active.mul_(scale), block_hidden, activated_gate)
            if grad_b_in is not None:
                block.bias_grad(grad_hidden, grad_b_in)
            if call.gradients.now:
                block.wgrad(grad_rows, active.mul_(scale), buffers[1])
                del grad_rows, active, activated_gate, grad_active
                wgrad_in(block, grad_hidden)
            elif call.gradients.wanted:
                deferred_operands[block.first_expert] = active.mul_(scale), grad_hidden
            block.matmul(grad_hidden, up, grad_input_rows[block.rows])

        def deferred_block(block: _Block) -> None:
            active, grad_hidden = deferred_operands.pop(block.first_expert)
            block.wgrad(permutation.permute(grad, block.rows), active, buffers[1])
            wgrad_in(block, grad_hidden)

        def finish_wgrads() -> list[Tensor | None]:
            if not call.gradients.now:
                buffers.extend(map(_WgradBuffer, (w_in, w_out), sums))
                call.for_each_block(deferred_block)
            return [buffer.for_autograd for buffer in buffers]

        call.for_each_block(backward_block)
        with record_function("dispatch"):
            grad_tokens = permutation.unpermute(grad_input_rows)
        grad_weights = permutation.slot_values(grad_row_weights, weights)
        return grad_tokens, grad_weights, *call.gradients(finish_wgrads), grad_b_in, None, None


def blocked_experts(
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
) -> Tensor:
    """Run tokens [T, H] through w_in [E, 1 or 2, W, H] and w_out [E, H, W]. `num_pairs` > 0."""
    sorted_rows = sort_into_blocks(expert_ids, num_pairs, w_in.shape, w_in.itemsize)
    gradients = WeightGradients(matmul.deferred, w_in, w_out)
    call = _Call(*sorted_rows, GLU(activation, w_in.shape[1]), gradients)
    b_in = None if b_in is None else b_in.flatten(1)
    return _BlockedExperts.apply(tokens, weights, w_in, w_out, b_in, call, needs_output)
