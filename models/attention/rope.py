"""The cos and sin tables of rotary position embeddings (RoPE; Su et al., 2021).

The decoder computes them once for each micro-batch. GQA and MLA apply them to q and k in their
`project`, through `meshmoe.models.kernels.rope`. For longer contexts the frequencies can be scaled
linearly (Chen et al., 2023), as in Llama 3, or by YaRN (Peng et al., 2023).
"""

import math

import torch
from torch import Tensor

from meshmoe.models.config import ModelConfig


def _interpolation_ramp(frequencies: Tensor, config: ModelConfig) -> Tensor | float:
    """Return how far to interpolate each frequency: from 0 (unchanged) to 1 (over the factor)."""
    scaling, length, size = config.rope.scaling, config.original_context_length, config.rotary_dim
    if scaling.kind == "linear" or length is None:
        return 1.0
    if scaling.kind == "llama3":
        rotations, high = frequencies * length / math.tau, scaling.high_freq_factor
        return ((high - rotations) / (high - scaling.low_freq_factor)).clamp(0, 1)
    # YaRN's ramp runs between the indices that rotate beta_fast and beta_slow times in `length`.
    first, last = (
        size / 2 * math.log(length / (rotations * math.tau), config.rope.theta)
        for rotations in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    indices = torch.arange(size // 2, device=frequencies.device)
    return ((indices - first) / (last - first or 1e-3)).clamp(0, 1)


def rope_tables(positions: Tensor, config: ModelConfig) -> tuple[Tensor, Tensor]:
    """Return cos and sin for these positions, each [B or 1, S, 1, D].

    Element i of a head pairs with element i + D / 2, so the first half of sin is negated.
    """
    size, scaling = config.rotary_dim, config.rope.scaling
    exponents = torch.arange(0, size, 2, device=positions.device) / size
    frequencies = 1.0 / config.rope.theta**exponents
    if scaling.kind != "none":
        ramp = _interpolation_ramp(frequencies, config)
        frequencies = frequencies / scaling.factor * ramp + frequencies * (1 - ramp)
    angles = positions[..., None, None] * frequencies
    cos, sin = angles.cos() * scaling.amplitude, angles.sin() * scaling.amplitude
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
