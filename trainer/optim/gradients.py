"""The global gradient norm, clipping, and dynamic loss scaling.

Neither clipping nor unscaling makes a pass over the gradients. Both give a scalar, and the
optimizer's kernel divides by the two as it reads each gradient. All values stay on the device, so
conditions here are written with `torch.where`: an `if` would make the host wait.
"""

import torch
from torch import Tensor

from meshmoe.trainer import compat
from meshmoe.trainer.parallel.placement import ParameterShard

_INITIAL_SCALE = 2.0**16
_GROWTH_INTERVAL = 1000  # updates without an overflow, after which the loss scale doubles
_UPCAST_ELEMENTS = 1 << 18  # of a bf16 gradient at a time, so that the fp32 copy stays in cache


def _row_norms(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float32:
        return torch.linalg.vector_norm(tensor, dim=-1).flatten()
    rows = tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
    chunks = rows.split(max(1, _UPCAST_ELEMENTS // rows.shape[1]))
    return torch.cat([_row_norms(chunk.float()) for chunk in chunks])


def squared_norm(tensors: list[Tensor], device: torch.device) -> Tensor:
    """Return the sum of the squares of all elements, as a float64 scalar on `device`."""
    tensors = [tensor for tensor in tensors if tensor.numel()]
    total = torch.zeros((), dtype=torch.float64, device=device)
    # The CPU's norm is one long fp32 sum, which drifts on a large tensor, so take it row by row.
    row_norms = [_row_norms(tensor) for tensor in tensors if tensor.is_cpu]
    if row_norms:
        total += torch.cat(row_norms).double().square().sum()
    on_device = [tensor for tensor in tensors if not tensor.is_cpu]
    if on_device:
        total += torch.stack(compat.foreach_norm(on_device)).double().square().sum()
    return total


def local_squared_norm(shards: list[ParameterShard], device: torch.device) -> Tensor:
    """Return this rank's term of the squared global gradient norm.

    Only one replica of each shard counts, so the sum over all ranks has every element exactly once.
    """
    return squared_norm([shard.grad for shard in shards if shard.counted], device)


def clip_divisor(norm: Tensor, max_norm: float | None) -> Tensor:
    """Return the number to divide the gradients by, so that their norm is at most `max_norm`."""
    if max_norm is None:
        return torch.ones_like(norm)
    return ((norm + 1e-6) / max_norm).clamp(min=1)


class LossScale:
    """Dynamic loss scaling, which keeps fp16 gradients in range (Micikevicius et al., 2018).

    The scale halves on an overflow, down to 1, and doubles after a run of updates without one. All
    ranks see the same overflows, so their scales agree. If it is not `dynamic`, it stays at 1.
    """

    def __init__(self, device: torch.device, *, dynamic: bool) -> None:
        self.dynamic = dynamic
        initial = _INITIAL_SCALE if dynamic else 1.0
        self.value = torch.full((), initial, dtype=torch.float64, device=device)
        # Updates since the last overflow or growth. Checkpoints store it under this name.
        self.calm_steps = torch.zeros((), dtype=torch.int64, device=device)

    def update(self, updated: Tensor, overflow: Tensor) -> Tensor:
        """Adjust the scale after a step, and return whether an overflow has lowered it."""
        if not self.dynamic:
            return torch.zeros_like(overflow)
        backoff = overflow & (self.value > 1)
        self.calm_steps.add_(updated).masked_fill_(overflow, 0)
        grow = self.calm_steps >= _GROWTH_INTERVAL
        self.calm_steps.masked_fill_(grow, 0)
        self.value.copy_(torch.where(backoff, self.value / 2, self.value))
        self.value.copy_(torch.where(grow, self.value * 2, self.value))
        return backoff
