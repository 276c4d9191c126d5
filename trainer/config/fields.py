"""Field types and checks that the groups share."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le, MinLen

from models.config import Auto, Count, Fraction, NonNegative, Positive, Whole

__all__ = ["Auto", "Count", "Fraction", "NonNegative", "Positive", "Whole"]


class IsPath:
    """Marks a string in which a leading `~` is the home folder."""


Ratio = Annotated[float, Ge(0), Le(1)]
PathText = Annotated[str, MinLen(1), IsPath]
DeviceType = Literal["cpu", "cuda"]
Precision = Literal["bf16", "fp16", "fp32"]


def refuse_idle(config: Any, group: str, keys: Iterable[str], reason: str) -> None:
    """Refuse any of `keys` that was changed, in a setting where it would do nothing."""
    for key in keys:
        field = config.__dataclass_fields__[key]
        default = field.default_factory() if callable(field.default_factory) else field.default
        if getattr(config, key) != default:
            raise ValueError(f"{group}.{key} has no effect {reason}.")
