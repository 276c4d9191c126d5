"""Field types and checks that the sections share."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Lt, MinLen

Count = Annotated[int, Ge(1)]
Whole = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Ge(0), Lt(1)]
Auto = Literal["auto"]
ActivationName = Literal["silu", "gelu", "relu"]


class IsPath:
    """Marks a string in which a leading `~` is the home folder."""


PathText = Annotated[str, MinLen(1), IsPath]


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def sizes_that_divide(number: int) -> str:
    return ", ".join(map(str, divisors(number)))


def refuse_idle(config: Any, group: str, keys: Iterable[str], reason: str) -> None:
    """Refuse any of `keys` that was changed, in a setting where it would do nothing."""
    for key in keys:
        field = config.__dataclass_fields__[key]
        default = field.default_factory() if callable(field.default_factory) else field.default
        if getattr(config, key) != default:
            raise ValueError(f"{group}.{key} has no effect {reason}.")
