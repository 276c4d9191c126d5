"""The cos and sin tables of rotary position embeddings (RoPE; Su et al., 2021).

The decoder computes them once for each micro-batch. GQA and MLA apply them to q and k in their
`project`, through `meshmoe.models.kernels.rope`. For longer contexts the frequencies can be scaled
linearly (Chen et al., 2023), as in Llama 3, by YaRN (Peng et al., 2023), or by LongRoPE (Ding et
al., 2024).

Element i of a head always pairs with element i + D / 2, and partial RoPE gives the last pairs an
angle of zero. So one kernel serves every family. A family that pairs other elements has its query
and key rows permuted when it is loaded or exported, which changes no attention score.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.config import ModelConfig
from meshmoe.models.config.attention import Rotary

RopeTables = tuple[Tensor, Tensor]  # cos and sin


def _interpolation_ramp(frequencies: Tensor, rotary: Rotary, config: ModelConfig) -> Tensor | float:
    """Return how far to interpolate each frequency: from 0 (unchanged) to 1 (over the factor)."""
    scaling, length, size = config.rope.scaling, config.original_context_length, rotary.spread
    if scaling.kind == "linear" or length is None:
        return 1.0
    if scaling.kind == "llama3":
        rotations, high = frequencies * length / math.tau, scaling.high_freq_factor
        return ((high - rotations) / (high - scaling.low_freq_factor)).clamp(0, 1)
    # YaRN's ramp runs between the indices that rotate beta_fast and beta_slow times in `length`.
    first, last = (
        size / 2 * math.log(length / (rotations * math.tau), rotary.theta)
        for rotations in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    indices = torch.arange(len(frequencies), device=frequencies.device)
    return ((indices - first) / (last - first or 1e-3)).clamp(0, 1)


def uses_long_factors(config: ModelConfig, seq_length: int) -> bool:
    """Return whether LongRoPE gives a sequence of this length its second set of frequencies."""
    original = config.original_context_length or 0
    return config.rope.scaling.kind == "longrope" and seq_length > original


def _mrope_axes(frequencies: Tensor, config: ModelConfig) -> Tensor:
    """Return what each frequency encodes in interleaved mRoPE: 0 time, 1 height or 2 width."""
    indices = torch.arange(len(frequencies), device=frequencies.device)
    if config.vision.mrope_section is None:
        return indices % 3
    _, heights, widths = config.vision.mrope_section
    return (indices % 3).where(indices // 3 < torch.where(indices % 3 == 1, heights, widths), 0)


def rope_tables(
    positions: Tensor, rotary: Rotary, config: ModelConfig, seq_length: int
) -> RopeTables:
    """Return cos and sin, each [B or 1, S, 1, D]. The first half of sin is negated.

    `positions` are [B or 1, S], or for mRoPE [B, S, 3].
    """
    scaling = config.rope.scaling
    exponents = torch.arange(0, rotary.rotated, 2, device=positions.device) / rotary.spread
    frequencies = 1.0 / rotary.theta**exponents
    if scaling.kind == "longrope":
        is_long = uses_long_factors(config, seq_length)
        factors = torch.tensor(scaling.long_factor if is_long else scaling.short_factor)
        if positions.is_cuda:  # a copy from pageable memory would block the host
            factors = factors.pin_memory()
        frequencies = frequencies / factors.to(positions.device, non_blocking=True)
    elif scaling.kind != "none":
        ramp = _interpolation_ramp(frequencies, rotary, config)
        frequencies = frequencies / scaling.factor * ramp + frequencies * (1 - ramp)
    if positions.ndim == 3:
        angles = positions[..., None, _mrope_axes(frequencies, config)] * frequencies
    else:
        angles = positions[..., None, None] * frequencies
    cos, sin = angles.cos() * scaling.amplitude, angles.sin() * scaling.amplitude
    if unrotated := (rotary.size - rotary.rotated) // 2:
        cos, sin = F.pad(cos, (0, unrotated), value=1.0), F.pad(sin, (0, unrotated))
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
