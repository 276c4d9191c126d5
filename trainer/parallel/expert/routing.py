"""The bookkeeping that dispatchers share: which rank and which slot each expert is in."""

from typing import Protocol

import torch
from torch import Tensor

from meshmoe.models.kernels.permute import Permutation, RowMap
from meshmoe.models.moe.backends import Routing


def pairs_by_rank(expert_ids: Tensor, experts_per_rank: int, ranks: int) -> Tensor:
    """Count how many of each token's experts each rank holds: [T, K] -> [T, ranks]."""
    columns = expert_ids // experts_per_rank + 1  # a dropped choice (-1) counts in column 0
    counts = expert_ids.new_zeros(len(expert_ids), ranks + 1)
    return counts.scatter_add_(1, columns, torch.ones_like(columns))[:, 1:]


def pack(routing: Routing) -> Tensor:
    """Join ids and routing weights in fp32, [T, 2K]. That is exact, and saves a collective."""
    return torch.cat([routing.expert_ids.float(), routing.weights.float()], dim=1)


class ExpertSlots:
    """The expert-to-slot table: where each global expert lies in this rank's stacked weights."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        # By the slots of a rank. Other ranks' experts have -1, and so does a last entry.
        self._tables: dict[int, Tensor] = {}

    def unpack(self, packed: Tensor, experts_per_rank: int, num_pairs: int | None) -> Routing:
        """Turn what `pack` made into a routing over local slots. A dropped choice stays -1."""
        if experts_per_rank not in self._tables:
            experts = torch.arange(self._ranks * experts_per_rank + 1, device=packed.device)
            is_local = experts // experts_per_rank == self._rank
            self._tables[experts_per_rank] = torch.where(is_local, experts % experts_per_rank, -1)
        ids, weights = packed.chunk(2, dim=1)
        return Routing(self._tables[experts_per_rank][ids.long()], weights, num_pairs)


class PermutationPlan(Protocol):
    """The permutation before an all_to_all: one row for each token and each rank that it visits."""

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
    """Plan the permutation for `expert_ids` [T, K], in which -1 is a dropped choice."""
    plan = _TritonPlan if kernel == "triton" else _TorchPlan
    return plan(expert_ids, experts_per_rank, ranks)
