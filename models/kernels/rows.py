"""Copy tokens to rows sorted by destination, and sum rows back to their tokens.

Each is the other's gradient. The sum is a gather too, not a scatter-add, so it needs no atomics
and gives the same bits on every run.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


class Permutation(ABC):
    """A differentiable map between T tokens and R rows."""

    @abstractmethod
    def move(self, values: Tensor, *, inverse: bool) -> Tensor:
        """Permute, or if `inverse` unpermute, outside autograd."""

    def permute(self, tokens: Tensor) -> Tensor:
        """[T, H] -> [R, H]"""
        return _Permute.apply(tokens, self, False)

    def unpermute(self, rows: Tensor) -> Tensor:
        """[R, H] -> [T, H], each token's rows summed."""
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
    rows_by_token: Tensor  # the rows that count, in the order of their tokens
    token_starts: Tensor  # [T], where each token's rows start in rows_by_token

    @classmethod
    def of(cls, used: Tensor, slots: Tensor, rows: Tensor, token_of_row: Tensor) -> "RowMap":
        """`slots` lists the true entries of `used` [T, n], flattened; `rows` has each one's row."""
        place = used.flatten().cumsum(0) - 1
        rows_by_token = torch.empty_like(rows).index_copy_(0, place[slots], rows)
        per_token = used.sum(1)
        return cls(token_of_row, rows_by_token, per_token.cumsum(0) - per_token)

    def move(self, values: Tensor, *, inverse: bool) -> Tensor:
        if not inverse:
            return values.index_select(0, self.token_of_row)
        if len(self.rows_by_token) == 0:
            return values.new_zeros(len(self.token_starts), values.shape[1])
        rows = values.detach().contiguous()
        return F.embedding_bag(self.rows_by_token, rows, self.token_starts, mode="sum")
