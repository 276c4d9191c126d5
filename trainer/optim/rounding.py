"""Stochastic rounding (Gupta et al., 2015) whose noise does not depend on the layout.

A value rounds up with a probability that makes the result unbiased, so updates that are smaller
than the format's resolution still add up. An element's noise is a hash of its index in the
unsharded tensor, of the tensor's key, and of the number of updates so far. The kernels in
`kernels/` repeat this arithmetic.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshmoe.models.kernels.counter_rng import key_for

_LOW_32_BITS = 0xFFFFFFFF
NEAREST = 0x80008000  # as noise, it rounds to the nearest value


class GlobalIndex(NamedTuple):
    """Maps a shard's flat indices to those of the unsharded tensor, where it lies in equal runs."""

    base: int
    run: int  # elements that are consecutive in both
    stride: int  # between the starts of two runs, in the unsharded tensor

    @classmethod
    def of(
        cls, local: Sequence[int], shape: Sequence[int], offsets: Sequence[int]
    ) -> "GlobalIndex":
        """Describe a shard that is sharded along its first dimension, and at most one other."""
        (dim,) = [dim for dim in range(1, len(shape)) if local[dim] != shape[dim]] or [0]
        base = sum(offset * math.prod(shape[n + 1 :]) for n, offset in enumerate(offsets))
        return cls(base, math.prod(local[dim:]), math.prod(shape[dim:]))

    def span(self, start: int, count: int, device: torch.device) -> Tensor:
        """Return the global indices of `count` local elements, from `start` on."""
        local = torch.arange(start, start + count, device=device)
        return self.base + local // self.run * self.stride + local % self.run


def noise_key(seed: int, parameter: str, role: str) -> int:
    """Return the 31-bit key of a parameter's `weight`, or of one of its optimizer states."""
    return key_for(seed, f"{parameter}/{role}") >> 33


def _mix(bits: Tensor) -> Tensor:
    """Apply MurmurHash3's 32-bit finaliser. The values are int64, as torch has no uint32 shift."""
    bits = bits & _LOW_32_BITS
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & _LOW_32_BITS
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & _LOW_32_BITS
    return bits ^ (bits >> 16)


def noise(key: int, updates: Tensor, indices: Tensor) -> Tensor:
    """Return 32 random bits for each global index. The upper 16 round the element itself."""
    return _mix(indices ^ _mix(updates.long() * 0x9E3779B9 + key))


def round_to_bf16(x: Tensor, noise_16: Tensor) -> Tensor:
    """Round fp32 values to bf16, by adding 16 bits of noise to the bits that are dropped."""
    return ((x.view(torch.int32) + noise_16.int()) >> 16).short().view(torch.bfloat16)
