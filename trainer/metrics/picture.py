"""The layer-by-expert load map."""

import numpy as np

# An expert's tokens over its layer's mean, and the colour for that.
COLOURS = {0: (33, 102, 172), 1: (247, 247, 247), 4: (178, 24, 43)}
CAPTION = "A row a layer, a column an expert. Blue: idle. White: even. Red: 4x or more."


def relative_load(counts: list[list[int]]) -> np.ndarray:
    load = np.array(counts, dtype=float)
    return load / load.mean(1, keepdims=True).clip(min=1e-9)


def picture(counts: list[list[int]]) -> np.ndarray:
    """RGB, [height, width, 3]."""
    load, channels = relative_load(counts), zip(*COLOURS.values(), strict=True)
    cells = np.stack([np.interp(load, list(COLOURS), channel) for channel in channels], axis=-1)
    zoom = max(2, min(32, 768 // max(load.shape)))
    return cells.astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1)
