"""Rotary positions, with the scalings that stretch them over a longer context."""

import math

import torch
from torch import Tensor

from meshmoe.models.config import ModelConfig


def _slowed_share(frequencies: Tensor, config: ModelConfig) -> Tensor | float:
    """For each frequency, from 0 (left alone) to 1 (divided by the factor)."""
    scaling, length, size = config.rope.scaling, config.unstretched_length, config.rotated_size
    if scaling.kind == "linear" or length is None:
        return 1.0
    if scaling.kind == "llama3":
        turns, most = frequencies * length / math.tau, scaling.high_freq_factor
        return ((most - turns) / (most - scaling.low_freq_factor)).clamp(0, 1)
    # YaRN's ramp runs over the frequencies' indices, between those that make so many turns.
    first, last = (
        size / 2 * math.log(length / (turns * math.tau), config.rope.theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    indices = torch.arange(size // 2, device=frequencies.device)
    return ((indices - first) / (last - first or 1e-3)).clamp(0, 1)


def rotation(positions: Tensor, config: ModelConfig) -> tuple[Tensor, Tensor]:
    """cos and signed sin, each [B or 1, S, 1, D]. Element i pairs with element i + D / 2."""
    size, scaling = config.rotated_size, config.rope.scaling
    exponents = torch.arange(0, size, 2, device=positions.device) / size
    frequencies = 1.0 / config.rope.theta**exponents
    if scaling.kind != "none":
        share = _slowed_share(frequencies, config)
        frequencies = frequencies / scaling.factor * share + frequencies * (1 - share)
    angles = positions[..., None, None] * frequencies
    cos, sin = angles.cos() * scaling.amplitude, angles.sin() * scaling.amplitude
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
