"""Field types and checks that the sections share."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

from annotated_types import Ge, Gt, Le, Lt, MinLen

T = TypeVar("T")

MOST_LAYERS = 1024

Count = Annotated[int, Ge(1)]
Layers = Annotated[int, Ge(1), Le(MOST_LAYERS)]
Width = Annotated[int, Ge(1), Le(1 << 20)]
Experts = Annotated[int, Ge(0), Le(1 << 16)]
Size = Annotated[int, Ge(1), Le(1 << 24)]
Whole = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Ge(0), Lt(1)]
Auto = Literal["auto"]
ActivationName = Literal["silu", "gelu", "relu"]


class IsPath:
    """Marks a string in which a leading `~` is the home folder."""


PathText = Annotated[str, MinLen(1), IsPath]


ON_RESUME = "on_resume"
OnResume = Literal["free", "reported", "fixed"]


def _marked(rule: OnResume, default: T) -> T:
    if isinstance(default, list | dict) or dataclasses.is_dataclass(default):
        return dataclasses.field(
            default_factory=lambda: copy.deepcopy(default), metadata={ON_RESUME: rule}
        )
    return dataclasses.field(default=default, metadata={ON_RESUME: rule})


def free(default: T) -> T:
    """Declare a key, or a whole section, that a resumed run may change."""
    return _marked("free", default)


def reported(default: T) -> T:
    """Declare one that it may change too, though that changes what is learnt: the run says so."""
    return _marked("reported", default)


def fixed(default: T) -> T:
    """Declare one that makes a run what it is. Only a branch may change it."""
    return _marked("fixed", default)


class NoEffect(ValueError):
    """A key is set where it would do nothing."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key} has no effect {reason}.")
        self.key = key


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
            raise NoEffect(f"{group}.{key}", reason)
