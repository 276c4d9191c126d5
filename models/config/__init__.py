"""The model's settings, as frozen dataclasses that import no torch.

Start at `ModelConfig` in model.py. It nests the RoPE and MLA settings of attention.py and the
router and expert settings of moe.py. fields.py has the field types that every config shares.
The string under a field is its entry in docs/config.md.
"""

from meshmoe.models.config.attention import LatentConfig, RopeConfig, RopeScaling
from meshmoe.models.config.fields import divisors
from meshmoe.models.config.model import KernelsConfig, ModelConfig, Span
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
