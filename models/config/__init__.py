"""The model's settings, as plain data. The string under a field is its entry in the manual."""

from meshmoe.models.config.attention import LatentConfig, RopeConfig, RopeScaling
from meshmoe.models.config.fields import divisors
from meshmoe.models.config.kernels import KernelsConfig
from meshmoe.models.config.model import ModelConfig, Span
from meshmoe.models.config.moe import MoEConfig, RouterConfig

__all__ = [
    "KernelsConfig",
    "LatentConfig",
    "MoEConfig",
    "ModelConfig",
    "RopeConfig",
    "RopeScaling",
    "RouterConfig",
    "Span",
    "divisors",
]
