"""What every dispatcher needs to know about where choices go."""

import torch
from torch import Tensor


def pairs_by_rank(expert_ids: Tensor, experts_per_rank: int, ranks: int) -> Tensor:
    """[T, K] -> [T, ranks]: how many of a token's experts each rank holds."""
    homes = expert_ids // experts_per_rank + 1  # a dropped choice (-1) counts in column 0
    counts = expert_ids.new_zeros(len(expert_ids), ranks + 1)
    return counts.scatter_add_(1, homes, torch.ones_like(homes))[:, 1:]


def pack(expert_ids: Tensor, weights: Tensor) -> Tensor:
    """Ids ride with the weights, as floats, which is exact and saves a collective."""
    return torch.cat([expert_ids.float(), weights.float()], dim=1)


class Unpacker:
    """Splits what `pack` made into ids among this rank's experts (else -1), and weights."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._local_ids: Tensor | None = None  # by global id. A dropped choice reads the last.

    def __call__(self, packed: Tensor, experts_per_rank: int) -> tuple[Tensor, Tensor]:
        if self._local_ids is None:
            every = torch.arange(self._ranks * experts_per_rank + 1, device=packed.device)
            here = every // experts_per_rank == self._rank
            self._local_ids = torch.where(here, every % experts_per_rank, -1)
        ids, weights = packed.chunk(2, dim=1)
        return self._local_ids[ids.long()], weights
