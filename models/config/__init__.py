"""The model's settings, as plain data. The string under a field is its entry in the manual."""

from models.config.attention import LatentConfig, RopeConfig, RopeScaling
from models.config.fields import divisors
from models.config.kernels import KernelsConfig
from models.config.model import ModelConfig, Span
from models.config.moe import MoEConfig, RouterConfig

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
