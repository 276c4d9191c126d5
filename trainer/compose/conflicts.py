"""Finds a preset, chosen on the command line, that a recipe's values would override."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.errors import UserError

_DEFAULT_PRESETS = {
    "model": "tiny",
    "data": "stdlib",
    "optimizer": "adamw",
    "schedule": "cosine",
    "parallel": "fsdp",
    "ep_plan": "alltoall",
    "recompute_plan": "none",
}


@dataclass(frozen=True)
class Layer:
    """One file of the composition. Later layers win."""

    name: str
    parent: str | None  # the file whose defaults list brought it in
    values: dict[str, Any]  # by dotted key


def refuse_overridden(layers: Sequence[Layer], typed: Mapping[str, str]) -> None:
    """`typed` holds the command line's overrides, by key."""
    parents = {layer.name: layer.parent for layer in layers}

    def comes_from(name: str | None, preset: str) -> bool:
        return name is not None and (name == preset or comes_from(parents.get(name), preset))

    winners = {key: layer for layer in layers for key in layer.values}
    for group, choice in typed.items():
        preset = f"{group}/{choice}"
        own = [layer for layer in layers if comes_from(layer.name, preset)]
        for key, value in {k: v for layer in own for k, v in layer.values.items()}.items():
            winner = winners[key]
            # A preset for a part of this one's section (router= in model=) is meant to win.
            part = winner.name.rpartition("/")[0]
            refines = part in typed and f".{part}." in f".{key}."
            settled = is_within(key, (name for name in typed if "." in name or name == key))
            if winner.values[key] != value and not refines and not settled:
                raise UserError(
                    f"{group}={choice} would be overridden: it sets {key} to {value}, and "
                    f"{winner.name}.yaml then sets it to {winner.values[key]}.\n"
                    f"Add {key}=VALUE to say which you mean, or take the key out of that file."
                )


def chosen(layers: Sequence[Layer], typed: Mapping[str, str]) -> list[Layer]:
    """Return the layers that the user has asked for, without the schema and the default presets."""
    unasked = {f"{group}/{name}" for group, name in _DEFAULT_PRESETS.items() if group not in typed}
    return [layer for layer in layers if layer.name not in {"schema", *unasked}]
