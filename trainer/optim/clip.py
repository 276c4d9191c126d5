"""The gradient's norm, with every element counted once, and clipping by it."""

import torch
from torch import Tensor

from meshmoe.trainer import compat
from meshmoe.trainer.parallel.shards import ParameterShard


def squared_norm(tensors: list[Tensor], device: torch.device) -> Tensor:
    """A float64 scalar."""
    tensors = [tensor for tensor in tensors if tensor.numel()]
    # The CPU adds in one long fp32 sum, which drifts on a large tensor, so it goes row by row.
    parts = [torch.linalg.vector_norm(t, dim=-1).flatten() for t in tensors if t.is_cpu]
    total = torch.zeros((), dtype=torch.float64, device=device)
    if parts:
        total += torch.cat(parts).double().square().sum()
    if on_device := [tensor for tensor in tensors if not tensor.is_cpu]:
        total += torch.stack(compat.norms(on_device)).double().square().sum()
    return total


def own_squared_norm(shards: list[ParameterShard], device: torch.device) -> Tensor:
    """This rank's term: summed over all ranks, it is the whole gradient's squared norm."""
    return squared_norm([shard.grad for shard in shards if shard.counted], device)


def clip_divisor(norm: Tensor, max_norm: float | None) -> Tensor:
    """What the gradient is divided by, to bring its norm within `max_norm`."""
    return torch.ones_like(norm) if max_norm is None else ((norm + 1e-6) / max_norm).clamp(min=1)
