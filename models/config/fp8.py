"""`Fp8Config`: which layers multiply in FP8, and how their operands are scaled."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import MinLen

FP8_BLOCK = 128
FP8_KEYS = "model.fc_type", "model.fp8.recipe", "model.fp8.apply_modules"


@dataclass(frozen=True)
class Fp8Config:
    """The settings of `model.fc_type=fp8`. See [FP8](fp8.md)."""

    recipe: Literal["rowwise", "blockwise"] = "rowwise"
    """rowwise: a scale for each token, and for each row of a weight. blockwise: DeepSeek-V3's, one
    for 1 x 128 activations and for 128 x 128 weights."""
    apply_modules: Annotated[list[str], MinLen(1)] = field(default_factory=lambda: ["layers.{*}"])
    """Patterns of the modules whose linear layers and experts multiply in FP8."""
