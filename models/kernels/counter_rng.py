"""A counter-based random number generator: SplitMix64 (Steele et al., 2014), on any device.

Each value is a pure function of a key and a counter. With an element's global index as the counter,
a rank can draw its shard of a tensor and get the values that one process would.
"""

import hashlib
import math

import torch
from torch import Tensor


def key_for(seed: int, name: str) -> int:
    """Derive a 64-bit key. Unlike `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=8).digest())


def _signed(value: int) -> int:
    """Return the int64 with the same low 64 bits. torch has no uint64 arithmetic."""
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


def _shift_right(bits: Tensor, by: int) -> Tensor:
    return (bits >> by).bitwise_and_((1 << (64 - by)) - 1)


def random_bits(key: int, counter: Tensor) -> Tensor:
    """Return output number `counter` (int64, from 0) of the SplitMix64 stream seeded by `key`."""
    bits = (counter + 1).mul_(_signed(0x9E3779B97F4A7C15)).add_(_signed(key))
    bits.bitwise_xor_(_shift_right(bits, 30)).mul_(_signed(0xBF58476D1CE4E5B9))
    bits.bitwise_xor_(_shift_right(bits, 27)).mul_(_signed(0x94D049BB133111EB))
    return bits.bitwise_xor_(_shift_right(bits, 31))


def uniform(key: int, counter: Tensor) -> Tensor:
    """Draw float64 values, uniform and strictly between -1 and 1."""
    return (random_bits(key, counter) >> 12).double().add_(0.5).mul_(2.0**-51)


def normal(key: int, counter: Tensor) -> Tensor:
    """Draw normal float64 values with mean 0 and variance 1."""
    return torch.erfinv(uniform(key, counter)).mul_(math.sqrt(2))
