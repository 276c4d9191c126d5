"""Field types and checks that the groups share."""

from typing import Annotated, Literal

from annotated_types import Ge, Le

from models.config.fields import (
    Auto,
    Count,
    Fraction,
    IsPath,
    NonNegative,
    PathText,
    Positive,
    Whole,
    refuse_idle,
)

__all__ = [
    "Auto",
    "Count",
    "Fraction",
    "IsPath",
    "NonNegative",
    "PathText",
    "Positive",
    "Whole",
    "refuse_idle",
]

Ratio = Annotated[float, Ge(0), Le(1)]
DeviceType = Literal["cpu", "cuda"]
Precision = Literal["bf16", "fp16", "fp32"]
