"""Fewer points that draw the same line."""

import numpy as np


def thinned(steps: np.ndarray, values: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The ends, and the lowest and the highest finite point of each stretch: a spike stays."""
    finite = np.isfinite(values)
    steps, values = steps[finite], values[finite]
    if len(values) <= most:
        return steps, values
    width = -(-len(values) // (most // 2))
    stretches = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    firsts = np.arange(len(stretches)) * width
    ends = [0, len(values) - 1]
    kept = np.unique([*ends, *(firsts + stretches.argmin(1)), *(firsts + stretches.argmax(1))])
    return steps[kept], values[kept]
