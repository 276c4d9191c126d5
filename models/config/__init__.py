"""The model's settings, as frozen dataclasses that import no torch.

Start at `ModelConfig` in model.py. It nests the settings of attention.py, recurrent.py, moe.py and
vision.py, and checks.py refuses those that do not fit together. fields.py has the field types of
all configs. The string under a field is its entry in docs/config.md.
"""

from meshmoe.models.config.attention import LatentConfig, RopeConfig, RopeScaling
from meshmoe.models.config.fields import divisors
from meshmoe.models.config.kernels import KernelsConfig
from meshmoe.models.config.model import ModelConfig, MtpConfig, Span
from meshmoe.models.config.moe import MoEConfig, RouterConfig
from meshmoe.models.config.vision import VisionConfig

__all__ = [
    "KernelsConfig",
    "LatentConfig",
    "MoEConfig",
    "ModelConfig",
    "MtpConfig",
    "RopeConfig",
    "RopeScaling",
    "RouterConfig",
    "Span",
    "VisionConfig",
    "divisors",
]
