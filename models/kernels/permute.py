"""Permute tokens into rows sorted by destination, and unpermute rows into a sum for each token.

The destination is a rank before an all_to_all, and an expert before the grouped GEMMs. Permute and
unpermute are each other's gradient. The sum is a gather, not a scatter-add, so it needs no atomics
and gives the same bits on every run.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Permutation(ABC):
    """A differentiable map between T tokens and R rows."""

    @abstractmethod
    def move(self, values: Tensor, *, inverse: bool) -> Tensor:
        """Permute, or if `inverse` unpermute, outside autograd."""

    def permute(self, tokens: Tensor) -> Tensor:
        """Copy each token to its rows: [T, H] -> [R, H]."""
        return _Permute.apply(tokens, self, False)

    def unpermute(self, rows: Tensor) -> Tensor:
        """Sum each token's rows: [R, H] -> [T, H]."""
        return _Permute.apply(rows, self, True)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, permutation: Permutation, inverse: bool) -> Tensor:
        ctx.permutation, ctx.inverse = permutation, inverse
        return permutation.move(values, inverse=inverse)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Permute.apply(grad, ctx.permutation, not ctx.inverse), None, None


@dataclass(frozen=True)
class RowMap(Permutation):
    """Which token each of R rows copies. A token may have any number of rows, or none."""

    token_of_row: Tensor  # [R]
    rows_by_token: Tensor  # the rows that are not padding, in the order of their tokens
    token_starts: Tensor  # [T], where each token's rows start in rows_by_token

    @classmethod
    def of(cls, used: Tensor, slots: Tensor, rows: Tensor, token_of_row: Tensor) -> "RowMap":
        """Build the map from `used` [T, n], its true entries' flat `slots`, and their `rows`."""
        position = used.flatten().cumsum(0) - 1
        rows_by_token = torch.empty_like(rows).index_copy_(0, position[slots], rows)
        per_token = used.sum(1)
        return cls(token_of_row, rows_by_token, per_token.cumsum(0) - per_token)

    def move(self, values: Tensor, *, inverse: bool) -> Tensor:
        if not inverse:
            return values.index_select(0, self.token_of_row)
        if len(self.rows_by_token) == 0:
            return values.new_zeros(len(self.token_starts), values.shape[1])
        rows = values.detach().contiguous()
        return F.embedding_bag(self.rows_by_token, rows, self.token_starts, mode="sum")


@dataclass(frozen=True)
class ExpertPermutation:
    """Maps (token, expert) pairs to R rows sorted by expert, for use inside autograd functions."""

    row_map: RowMap
    slots: Tensor  # each pair's index in the flattened [T, K]
    rows: Tensor  # each pair's row

    def permute(self, tokens: Tensor, rows: slice = slice(None)) -> Tensor:
        """Gather the tokens [T, H] of these rows."""
        return tokens.index_select(0, self.row_map.token_of_row[rows])

    def unpermute(self, rows: Tensor) -> Tensor:
        """Sum each token's rows: [R, H] -> [T, H]."""
        return self.row_map.move(rows, inverse=True)

    def row_weights(self, weights: Tensor) -> Tensor:
        """Arrange routing weights by row: [T, K] -> [R, 1], with zero on padding rows."""
        padded = weights.new_zeros(len(self.row_map.token_of_row))
        return padded.index_copy_(0, self.rows, weights.flatten()[self.slots])[:, None]

    def slot_values(self, row_values: Tensor, weights: Tensor) -> Tensor:
        """Invert `row_weights`: [R] -> [T, K] like `weights`, with zero where there is no pair."""
        values = weights.new_zeros(weights.numel())
        return values.index_copy_(0, self.slots, row_values[self.rows]).view(weights.shape)


class SortedPairs(NamedTuple):
    """A routing's (token, expert) pairs, stably sorted by expert."""

    used: Tensor  # [T, K], false where the id is -1
    slots: Tensor  # each pair's index in the flattened [T, K]
    experts: Tensor  # each pair's expert
    tokens_per_expert: Tensor  # [E]

    def permutation(self) -> ExpertPermutation:
        """Give each pair one row."""
        rows = torch.arange(len(self.slots), device=self.slots.device)
        return self._permutation(rows, self.slots // self.used.shape[1])

    def padded_permutation(self, multiple: int, num_rows: int) -> ExpertPermutation:
        """Pad each expert's rows to a `multiple`, which makes `num_rows` in all.

        A padding row copies token 0 with weight 0, so it is finite and adds to no gradient.
        """
        padding = -self.tokens_per_expert % multiple
        rows = torch.arange(len(self.slots), device=self.slots.device)
        rows += (padding.cumsum(0) - padding)[self.experts]
        tokens = self.slots // self.used.shape[1]
        return self._permutation(rows, rows.new_zeros(num_rows).index_copy_(0, rows, tokens))

    def _permutation(self, rows: Tensor, token_of_row: Tensor) -> ExpertPermutation:
        row_map = RowMap.of(self.used, self.slots, rows, token_of_row)
        return ExpertPermutation(row_map, self.slots, rows)


def sort_pairs(expert_ids: Tensor, num_pairs: int, num_experts: int) -> SortedPairs:
    """Sort the `num_pairs` entries of `expert_ids` [T, K] that are not -1, with no host sync."""
    used = expert_ids >= 0
    experts, slots = expert_ids.where(used, num_experts).int().flatten().sort(stable=True)
    experts, slots = experts[:num_pairs], slots[:num_pairs]
    boundaries = torch.arange(num_experts + 1, device=experts.device, dtype=experts.dtype)
    return SortedPairs(used, slots, experts, torch.searchsorted(experts, boundaries).diff())
