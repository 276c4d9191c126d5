"""The field types, resume rules and checks that all config sections share.

A field's type carries its bounds. pydantic enforces them when a config is parsed, and
docs/config.md prints them. A field's default may be wrapped in `free`, `reported` or `fixed`,
which says whether a resumed run may change it.
"""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

from annotated_types import Ge, Gt, Le, Lt, MinLen

T = TypeVar("T")

MAX_LAYERS, MAX_MTP_LAYERS = 1024, 16

Count = Annotated[int, Ge(1)]
NonNegativeInt = Annotated[int, Ge(0)]
Layers = Annotated[int, Ge(1), Le(MAX_LAYERS)]
Width = Annotated[int, Ge(1), Le(1 << 20)]
Experts = Annotated[int, Ge(0), Le(1 << 16)]
Size = Annotated[int, Ge(1), Le(1 << 24)]
Ranks = Annotated[int, Ge(1), Le(1 << 17)]

Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Ge(0), Lt(1)]
Ratio = Annotated[float, Ge(0), Le(1)]

Auto = Literal["auto"]
ActivationName = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_swiglu"]
MixerName = Literal["attention", "delta_net", "mamba", "none"]
DeviceType = Literal["cpu", "cuda"]
Precision = Literal["bf16", "fp16", "fp32"]
DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class IsPath:
    """Marks a string as a path: parsing expands a leading `~`."""


class OrUrl:
    """Marks a path that may also be a URL. Parsing refuses one for any other path."""


PathText = Annotated[str, MinLen(1), IsPath]
PathOrUrl = Annotated[str, MinLen(1), IsPath, OrUrl]

ON_RESUME = "on_resume"  # the rule's key in a field's metadata
OnResume = Literal["free", "reported", "fixed"]


def _field_with_rule(rule: OnResume, default: T) -> T:
    if isinstance(default, list | dict) or dataclasses.is_dataclass(default):
        return dataclasses.field(
            default_factory=lambda: copy.deepcopy(default), metadata={ON_RESUME: rule}
        )
    return dataclasses.field(default=default, metadata={ON_RESUME: rule})


def free(default: T) -> T:
    """Declare a key or a section that a resumed run may change."""
    return _field_with_rule("free", default)


def reported(default: T) -> T:
    """Declare a key that a resumed run may change, but reports, as it changes what is learnt."""
    return _field_with_rule("reported", default)


def fixed(default: T) -> T:
    """Declare a key or a section that a resumed run must keep. Only a branch may change it."""
    return _field_with_rule("fixed", default)


class NoEffect(ValueError):
    """A key is set where it would do nothing."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key} has no effect {reason}.")
        self.key = key


def refuse_unused(config: Any, section: str, keys: Iterable[str], reason: str) -> None:
    """Raise `NoEffect` if any of `keys` differs from its default.

    Call it where the other settings leave those keys unused. `reason` completes the sentence
    "section.key has no effect ...".
    """
    for key in keys:
        field = config.__dataclass_fields__[key]
        default = field.default_factory() if callable(field.default_factory) else field.default
        if getattr(config, key) != default:
            raise NoEffect(f"{section}.{key}", reason)


def divisors(number: int) -> list[int]:
    """Return the divisors of `number`, in ascending order."""
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def listed_divisors(number: int) -> str:
    """Return the divisors of `number` as text, for an error message."""
    return ", ".join(map(str, divisors(number)))
