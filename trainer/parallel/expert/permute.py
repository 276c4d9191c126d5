"""Plans the permutation before an all_to_all: a row for each token and each rank that it visits."""

from typing import Protocol

import torch
from torch import Tensor

from meshmoe.models.kernels.rows import Permutation, RowMap
from meshmoe.trainer.parallel.expert.routes import pairs_by_rank


class PermutationPlan(Protocol):
    @property
    def counts(self) -> Tensor:
        """[ranks, 2], int64: the rows for each rank, and the (token, expert) pairs in them."""

    def row_map(self, num_rows: int) -> Permutation:
        """Sort the rows by rank and then by token. `num_rows` is their sum in `counts`."""


class _TorchPlan:
    def __init__(self, expert_ids: Tensor, experts_per_rank: int, ranks: int) -> None:
        self._pairs = pairs_by_rank(expert_ids, experts_per_rank, ranks)
        self._visits = self._pairs > 0

    @property
    def counts(self) -> Tensor:
        return torch.stack([self._visits.sum(0), self._pairs.sum(0)], 1)

    def row_map(self, num_rows: int) -> Permutation:
        rank, token = torch.nonzero_static(self._visits.T, size=num_rows).unbind(1)
        rows = torch.arange(num_rows, device=token.device)
        return RowMap.of(self._visits, token * self._visits.shape[1] + rank, rows, token)


class _TritonPlan:
    def __init__(self, expert_ids: Tensor, experts_per_rank: int, ranks: int) -> None:
        from meshmoe.models.kernels.triton.sort import CountingSort

        self._sort = CountingSort(expert_ids, experts_per_rank, ranks)

    @property
    def counts(self) -> Tensor:
        return self._sort.counts.sum(0)

    def row_map(self, num_rows: int) -> Permutation:
        from meshmoe.models.kernels.triton.permute import SlotMap

        return SlotMap(self._sort.assign(), num_rows)


def plan_permutation(
    expert_ids: Tensor, experts_per_rank: int, ranks: int, kernel: str = "torch"
) -> PermutationPlan:
    """Plan for `expert_ids` [T, K], in which -1 is a dropped choice."""
    plan = _TritonPlan if kernel == "triton" else _TorchPlan
    return plan(expert_ids, experts_per_rank, ranks)
