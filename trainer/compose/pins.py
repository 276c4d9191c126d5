"""Takes what the user has set out of `parallel.search`, even where the value is the default."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from meshmoe.trainer.compose.conflicts import Layer, chosen
from meshmoe.trainer.compose.loaded import given_keys
from meshmoe.trainer.config.parallel import Searched
from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.config.schema import flatten, key_value
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.planner.search.choice import PINS

_KEY, _MICRO_BATCH = "parallel.search", "train.micro_batch_size"


def searches(plain: dict[str, Any]) -> bool:
    return bool(dict(flatten(plain)).get(_KEY))


def _refuse_both(names: Sequence[str], pinned: set[Searched], plain: dict[str, Any]) -> None:
    keys = {name: PINS[name] for name in sorted(pinned)}
    if dict(flatten(plain)).get(_MICRO_BATCH) is not None:
        keys["micro_batch"] = _MICRO_BATCH
    if both := [name for name in keys if name in names]:
        raise UserError(
            f"{_KEY} lists {listed(both)}, but the command, a preset or a recipe sets "
            f"{listed(keys[name] for name in both)}. Drop one of the two. parallel=auto opens a "
            f"preset's axes, and {_MICRO_BATCH}=null the micro-batch."
        )


def leave_out(
    plain: dict[str, Any], layers: Sequence[Layer], typed: Mapping[str, str], *, everything: bool
) -> None:
    """With `everything`, a config that searches nothing searches all that it has not set."""
    if not isinstance(plain.get("parallel"), dict):  # parsing will say so
        return
    given = given_keys(chosen(layers, typed), typed)
    names = key_value(_KEY, plain["parallel"].get("search", []))
    if everything and not names and _KEY not in typed:
        names = get_args(Searched)
    pinned = {name for name, pin in PINS.items() if any(is_within(key, [pin]) for key in given)}
    if _KEY in typed:
        _refuse_both(names, pinned, plain)
    plain["parallel"]["search"] = [name for name in names if name not in pinned]
