"""A rank's frozen experts with LoRA adapters, as one autograd function.

Each projection is x W^T + scale (x A^T) B^T, for a frozen W. The adapters have their own thin
grouped GEMMs, so neither a merged weight nor a gradient of W's size is formed. W may be stored in
NF4: it is dequantised for each GEMM, and never saved for the backward pass.

The steps are those of `grouped_gemm.py`. A backend supplies the GEMMs, as `Block`s of experts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.kernels import rehearsal
from meshmoe.models.kernels.activations import GLU
from meshmoe.models.kernels.cpu.experts import sort_into_blocks
from meshmoe.models.kernels.cpu.threads import for_each
from meshmoe.models.kernels.matmul import STANDARD_MATMUL, Matmul
from meshmoe.models.kernels.permute import ExpertPermutation, sort_pairs

_ALIGNMENT = 8  # elements: grouped GEMMs need rows of a multiple of 16 bytes


class ExpertAdapters(NamedTuple):
    """The local experts' adapters. The gate and the up-projection share one A, as in PEFT."""

    in_a: Tensor  # [E, rank, H]
    in_b: Tensor  # [E, parts x W, rank]
    out_a: Tensor  # [E, rank, W]
    out_b: Tensor  # [E, H, rank]
    scale: float


def _aligned(x: Tensor, dims: int = 1) -> Tensor:
    """Pad the last `dims` dimensions with zeros, to a multiple of the alignment."""
    padding = [n for size in x.shape[: -dims - 1 : -1] for n in (0, -size % _ALIGNMENT)]
    if any(padding):
        return F.pad(x, padding).contiguous()
    return x if dims > 1 and x.mT.is_contiguous() else x.contiguous()


@dataclass(frozen=True)
class Block:
    """Consecutive experts and their rows, with grouped GEMMs that a backend may replace."""

    experts: slice
    rows: slice
    counts: Tensor  # [its experts]: the rows of each
    offsets: Tensor  # their running sum, in int32

    def matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Multiply rows [R, a] by their experts' matrices [E, a, b]."""
        return self._matmul(_aligned(x), _aligned(matrices, 2))[:, : matrices.shape[2]]

    def wgrad(self, grad: Tensor, x: Tensor) -> Tensor:
        """Return grad.T @ x over each expert's rows: [R, a] and [R, b] -> [E, a, b]."""
        return self._wgrad(_aligned(grad), _aligned(x))[:, : grad.shape[1], : x.shape[1]]

    def values(self, matmul: Matmul, stored: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the frozen matrices of these experts, to compute with."""
        return matmul.values(stored[self.experts], dtype)

    def by_row(self, by_expert: Tensor, num_rows: int) -> Tensor:
        """Give each row its expert's entry of [E, n]."""
        rows = torch.arange(num_rows, device=by_expert.device, dtype=self.offsets.dtype)
        experts = torch.searchsorted(self.offsets, rows, right=True)
        return by_expert[self.experts][experts.clamp_(max=len(self.offsets) - 1)]

    def _matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        return rehearsal.grouped_mm(x, matrices, self.offsets)

    def _wgrad(self, grad: Tensor, x: Tensor) -> Tensor:
        # Nothing promises that the kernel writes the matrix of an expert with no rows.
        wgrad = STANDARD_MATMUL.wgrad(grad, x, self.offsets)
        return wgrad.masked_fill_((self.counts == 0)[:, None, None], 0)


class SortedRows(NamedTuple):
    """The (token, expert) pairs as rows sorted by expert, and the blocks that compute them."""

    permutation: ExpertPermutation
    blocks: list[Block]
    costs: list[int] | None = None  # on a CPU, where each block runs on one core

    def for_each_block(self, work: Callable[[Block], None]) -> None:
        if self.costs is None:
            work(*self.blocks)
        else:
            for_each(work, self.blocks, self.costs)


def _block(kind: type[Block], experts: slice, rows: slice, counts: Tensor) -> Block:
    return kind(experts, rows, counts, counts.cumsum(0, dtype=torch.int32))


def in_one_block(
    expert_ids: Tensor, num_pairs: int, num_experts: int, kind: type[Block] = Block
) -> SortedRows:
    """Sort the pairs for a GPU, where one grouped GEMM covers all experts, with no host sync."""
    pairs = sort_pairs(expert_ids, num_pairs, num_experts)
    block = _block(kind, slice(None), slice(None), pairs.tokens_per_expert)
    return SortedRows(pairs.permutation(), [block])


def in_cpu_blocks(tokens: Tensor, expert_ids: Tensor, num_pairs: int, w_in: Tensor) -> SortedRows:
    """Sort the pairs for a CPU, into blocks that fit a core's cache."""
    shape = *w_in.shape[:3], tokens.shape[1]
    permutation, found, costs = sort_into_blocks(expert_ids, num_pairs, shape, tokens.itemsize)
    blocks = []
    for one in found:
        experts = slice(one.first_expert, one.first_expert + len(one.sizes))
        blocks.append(_block(Block, experts, one.rows, expert_ids.new_tensor(one.sizes)))
    return SortedRows(permutation, blocks, costs)


class _Projection(NamedTuple):
    """A stack of frozen matrices, with its adapters if it has any."""

    matmul: Matmul
    stored: Tensor
    a: Tensor | None
    b: Tensor | None
    scale: float

    def _matrices(self, block: Block, dtype: torch.dtype) -> Tensor:
        return block.values(self.matmul, self.stored, dtype).flatten(1, -2)

    def _low_rank(self, block: Block, x: Tensor, matrices: Tensor) -> Tensor:
        return block.matmul(x, matrices[block.experts]) * self.scale

    def forward(self, block: Block, x: Tensor) -> Tensor:
        out = block.matmul(x, self._matrices(block, x.dtype).mT)
        if self.a is not None and self.b is not None:
            out += block.matmul(self._low_rank(block, x, self.a.mT), self.b[block.experts].mT)
        return out

    def backward(self, block: Block, grad: Tensor, x: Tensor, grads: list[Any]) -> Tensor:
        """Return the gradient of `x`, and write this block's part of A's and B's to `grads`."""
        grad_x = block.matmul(grad, self._matrices(block, grad.dtype))
        if self.a is not None and self.b is not None:
            grad_low = self._low_rank(block, grad, self.b)
            grad_x += block.matmul(grad_low, self.a[block.experts])
            grads[0][block.experts] = block.wgrad(grad_low, x)
            grads[1][block.experts] = block.wgrad(grad, self._low_rank(block, x, self.a.mT))
        return grad_x


class _Call(NamedTuple):
    """The arguments that need no gradient."""

    rows: SortedRows
    glu: GLU
    matmuls: tuple[Matmul, Matmul]  # of w_in and w_out
    scale: float
    needs_output: bool

    def projections(self, tensors: Any) -> tuple[_Projection, _Projection]:
        w_in, w_out, in_a, in_b, out_a, out_b = tensors
        return (
            _Projection(self.matmuls[0], w_in, in_a, in_b, self.scale),
            _Projection(self.matmuls[1], w_out, out_a, out_b, self.scale),
        )


def _gathered(parts: dict[int, Tensor]) -> Tensor:
    """Join the blocks' rows, which are keyed by their first expert."""
    ordered = [parts.pop(start) for start in sorted(parts)]
    return torch.cat(ordered) if len(ordered) > 1 else ordered[0]


class _AdaptedExperts(torch.autograd.Function):
    """Saves only its inputs and the up-projection's output for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, call: _Call, b_in: Tensor | None, tokens: Tensor, weights: Tensor, *matrices: Any
    ) -> Tensor:
        (up, down), permutation = call.projections(matrices), call.rows.permutation
        row_weights = permutation.row_weights(weights).to(tokens.dtype)
        hidden: dict[int, Tensor] = {}
        outputs: dict[int, Tensor] = {}

        def forward_block(block: Block) -> None:
            key = block.experts.start or 0
            hidden[key] = up.forward(block, permutation.permute(tokens, block.rows))
            if b_in is not None:
                hidden[key] += block.by_row(b_in, len(hidden[key]))
            if call.needs_output:
                active = call.glu.forward(hidden[key]).mul_(row_weights[block.rows])
                outputs[key] = down.forward(block, active)

        call.rows.for_each_block(forward_block)
        ctx.call = call
        ctx.save_for_backward(tokens, weights, _gathered(hidden), *matrices)
        if not call.needs_output:
            return torch.empty_like(tokens)
        return permutation.unpermute(_gathered(outputs))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tokens, weights, hidden, *matrices), call = ctx.saved_tensors, ctx.call
        (up, down), permutation = call.projections(matrices), call.rows.permutation
        row_weights = permutation.row_weights(weights).to(tokens.dtype)
        grad_row_weights = weights.new_empty(len(hidden))
        grads = [None if one is None else one.new_empty(one.shape) for one in matrices[2:]]
        grad_rows: dict[int, Tensor] = {}

        def backward_block(block: Block) -> None:
            block_hidden, scale = hidden[block.rows], row_weights[block.rows]
            active, activated_gate = call.glu.forward_with_gate(block_hidden)
            grad_out = permutation.permute(grad, block.rows)
            grad_active = down.backward(block, grad_out, active * scale, grads[2:])
            del grad_out
            grad_row_weights[block.rows] = torch.sum(grad_active * active, 1, dtype=weights.dtype)
            grad_hidden = call.glu.backward(grad_active.mul_(scale), block_hidden, activated_gate)
            del active, activated_gate, grad_active
            rows = permutation.permute(tokens, block.rows)
            grad_rows[block.experts.start or 0] = up.backward(block, grad_hidden, rows, grads[:2])

        call.rows.for_each_block(backward_block)
        grad_tokens = permutation.unpermute(_gathered(grad_rows))
        grad_weights = permutation.slot_values(grad_row_weights, weights)
        return None, None, grad_tokens, grad_weights, None, None, *grads


def adapted_experts(
    tokens: Tensor,
    weights: Tensor,
    rows: SortedRows,
    stacks: tuple[Tensor, Tensor],
    matmuls: tuple[Matmul, Matmul],
    adapters: ExpertAdapters | None,
    activation: str,
    b_in: Tensor | None,
    *,
    needs_output: bool,
) -> Tensor:
    """Run tokens [T, H] through the frozen `stacks`, w_in and w_out, and any adapters."""
    *low_rank, scale = adapters or (None, None, None, None, 0.0)
    call = _Call(rows, GLU(activation, stacks[0].shape[1]), matmuls, scale, needs_output)
    b_in = None if b_in is None else b_in.flatten(1)
    return _AdaptedExperts.apply(call, b_in, tokens, weights, *stacks, *low_rank)
