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


def unpack(packed: Tensor, rank: int, experts_per_rank: int) -> tuple[Tensor, Tensor]:
    """The ids among this rank's experts (-1 for all others), and the weights."""
    ids, weights = packed.chunk(2, dim=1)
    ids = ids.long() - rank * experts_per_rank
    return ids.where((ids >= 0) & (ids < experts_per_rank), -1), weights
