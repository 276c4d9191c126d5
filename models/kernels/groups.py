"""(token, expert) pairs as R rows sorted by expert, cut into the blocks that are computed at once.

An accelerator takes all rows as one block, in grouped products whose sizes the host never sees. A
CPU core takes a few experts at a time, so that what one operation writes is in cache for the next.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from meshmoe.models.kernels import rehearsal
from meshmoe.models.kernels.cpu.threads import for_each
from meshmoe.models.kernels.gradient_sum import GradientSum, write_product
from meshmoe.models.kernels.rows import RowMap
from meshmoe.models.kernels.sizes import CPU_BLOCK_BYTES, CPU_ROW_MULTIPLE


class Whole:
    """A tensor that the blocks fill. An accelerator's one block brings its own."""

    tensor: Tensor

    def __init__(self, like: Tensor, *shape: int) -> None:
        if in_blocks(like.device):
            self.tensor = like.new_empty(shape)


class MatrixGradient:
    """Where the blocks write the gradient of a stack of matrices."""

    total: Tensor

    def __init__(self, matrices: Tensor, running: GradientSum | None) -> None:
        self.shape, self.first = matrices.shape, True
        self.result: Tensor | None = None  # for autograd; None if it goes to the running sum
        if in_blocks(matrices.device) and running is not None:
            self.total, self.first = running.total, running.claim()
        elif in_blocks(matrices.device):
            self.total = self.result = matrices.new_empty(self.shape)


@dataclass(frozen=True)
class AllExperts:
    """An accelerator's one block."""

    sizes: Tensor  # [E]
    ends: Tensor  # [E], int32; the last is R, as grouped_mm leaves later rows unwritten
    rows = slice(None)

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """The block's rows [r, a] x [E, a, b] -> [r, b]"""
        return rehearsal.grouped_mm(rows, matrices, self.ends)

    def product_into(self, whole: Whole, rows: Tensor, matrices: Tensor) -> Tensor:
        """The same, as the block's part of [R, b]."""
        whole.tensor = self.product(rows, matrices)
        return whole.tensor

    def outer_into(self, whole: MatrixGradient, left: Tensor, right: Tensor) -> None:
        """[r, a] and [r, b] -> the block's part of [E, a, b]"""
        sums = rehearsal.grouped_mm(left.T, right, self.ends)
        # Nothing promises that the kernel writes the matrix of an empty group.
        whole.result = sums.masked_fill_((self.sizes == 0)[:, None, None], 0).view(whole.shape)


@dataclass(frozen=True)
class SomeExperts:
    """The same methods, for a run of experts whose sizes the host knows."""

    first: int
    sizes: list[int]
    rows: slice

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return self._multiply(rows, matrices, rows.new_empty(len(rows), matrices.shape[2]))

    def product_into(self, whole: Whole, rows: Tensor, matrices: Tensor) -> Tensor:
        return self._multiply(rows, matrices, whole.tensor[self.rows])

    def outer_into(self, whole: MatrixGradient, left: Tensor, right: Tensor) -> None:
        total = whole.total.view(-1, left.shape[1], right.shape[1])
        for expert, a, b in self._by_expert(left, right):
            write_product(total[expert], a.T, b, first=whole.first)  # zeros, from no rows

    def _multiply(self, rows: Tensor, matrices: Tensor, out: Tensor) -> Tensor:
        for expert, own, result in self._by_expert(rows, out):
            torch.mm(own, matrices[expert], out=result)
        return out

    def _by_expert(self, a: Tensor, b: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        experts = range(self.first, self.first + len(self.sizes))
        return zip(experts, a.split(self.sizes), b.split(self.sizes), strict=True)


Block = AllExperts | SomeExperts


@dataclass(frozen=True)
class Groups:
    row_map: RowMap
    slots: Tensor  # each pair's place in the flattened [T, K]
    rows: Tensor  # each pair's row
    blocks: list[Block]
    costs: list[int]  # of one product of each block

    def for_each_block(self, work: Callable[[Block], None]) -> None:
        for_each(work, self.blocks, self.costs)

    def row_weights(self, weights: Tensor) -> Tensor:
        """[T, K] -> [R, 1], zero on padding rows."""
        padded = weights.new_zeros(len(self.row_map.token_of_row))
        return padded.index_copy_(0, self.rows, weights.flatten()[self.slots])[:, None]

    def permute(self, tokens: Tensor, block: Block) -> Tensor:
        """[T, H] -> the block's rows"""
        return tokens.index_select(0, self.row_map.token_of_row[block.rows])


def in_blocks(device: torch.device) -> bool:
    return rehearsal.as_on_a_cpu(device)


def sort_by_expert(expert_ids: Tensor, num_pairs: int, w_in: Tensor) -> Groups:
    """`w_in` [E, a, b] tells how many experts there are, and how wide their rows."""
    num_experts, device = len(w_in), expert_ids.device
    used = expert_ids >= 0
    experts, slots = expert_ids.where(used, num_experts).int().flatten().sort(stable=True)
    experts, slots = experts[:num_pairs], slots[:num_pairs]
    every = torch.arange(num_experts + 1, device=device, dtype=experts.dtype)
    sizes = torch.searchsorted(experts, every).diff()
    rows = torch.arange(num_pairs, device=device)
    token_of_row = slots // expert_ids.shape[1]
    if not in_blocks(device):
        block = AllExperts(sizes, sizes.cumsum(0, dtype=torch.int32))
        return Groups(RowMap.of(used, slots, rows, token_of_row), slots, rows, [block], [0])
    counts = rehearsal.on_the_host(sizes, num_pairs)
    if w_in.element_size() == 2:
        # A padding row copies token 0 with weight 0: finite, and it adds nothing to any gradient.
        padding = -sizes % CPU_ROW_MULTIPLE
        rows += (padding.cumsum(0) - padding)[experts]
        counts = [count + -count % CPU_ROW_MULTIPLE for count in counts]
        token_of_row = rows.new_zeros(sum(counts)).index_copy_(0, rows, token_of_row)
    least_rows = CPU_BLOCK_BYTES // (max(w_in.shape[1:]) * w_in.element_size())
    blocks = list(_cut(counts, least_rows))
    costs = [sum(block.sizes) * w_in[0].numel() for block in blocks]
    return Groups(RowMap.of(used, slots, rows, token_of_row), slots, rows, [*blocks], costs)


def _cut(sizes: list[int], least_rows: int) -> Iterator[SomeExperts]:
    first = start = stop = 0
    for after, size in enumerate(sizes, 1):
        stop += size
        if stop - start >= least_rows or after == len(sizes):
            yield SomeExperts(first, sizes[first:after], slice(start, stop))
            first, start = after, stop
