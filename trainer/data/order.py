"""The order of the samples: a permutation for each epoch that is computed, never stored."""

import hashlib

import numpy as np

_ROUNDS = 6


def sample_order(positions: np.ndarray, size: int, seed: int | None) -> np.ndarray:
    """Which of `size` samples the run takes at each position. No seed: in the file's order."""
    epochs, indices = np.divmod(positions, size)
    if seed is not None:
        for epoch in np.unique(epochs):
            indices[epochs == epoch] = _permute(indices[epochs == epoch], size, f"{seed}/{epoch}")
    return indices


def _permute(indices: np.ndarray, size: int, key: str) -> np.ndarray:
    """A Feistel network permutes a power of four; what lands past `size` goes round again."""
    digest = hashlib.blake2b(key.encode(), digest_size=8 * _ROUNDS).digest()
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values, pending = indices.astype(np.uint64), np.ones(len(indices), bool)
    while pending.any():
        left, right = values[pending] >> half, values[pending] & mask
        for round_key in np.frombuffer(digest, "<u8"):
            mixed = (right + round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        values[pending] = (left << half) | right
        pending = values >= size
    return values.astype(np.int64)
