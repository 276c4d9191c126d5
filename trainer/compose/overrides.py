"""Rewrites overrides as people type them into what Hydra's grammar takes."""

import re
from collections.abc import Collection
from typing import Any, get_args, get_origin

from hydra.core.override_parser.types import Quote, QuotedString

from meshmoe.trainer.compose.limits import require_shallow
from meshmoe.trainer.compose.user_files import without_suffix
from meshmoe.trainer.config.schema import (
    alternatives,
    entry_type,
    field_types,
    key_types,
    unknown_key,
)
from meshmoe.trainer.config.slurm import PREFIX, SlurmConfig
from meshmoe.trainer.errors import UserError

# Hydra's own sweep functions.
_FUNCTION = re.compile(r"(choice|range|glob|interval|sort|shuffle|tag|str)\(.*\)")


def normalise(override: str, groups: Collection[str], *, sweep: bool) -> str:
    require_shallow(override)
    key, equals, value = override.partition("=")
    bare = key.lstrip("+")
    if key.startswith("~"):
        raise UserError(f"'{override}': keys and groups cannot be deleted. Set a value, or null.")
    if not equals:
        raise UserError(f"'{override}' is not an override. Write key=value, with no spaces.")
    if bare in groups:  # all of them are in the defaults already, so + would be refused
        return f"{bare}={without_suffix(value)}"
    if bare.startswith(("hydra.", "hydra/")) and not bare.startswith(PREFIX):
        return override

    types = key_types() | key_types(SlurmConfig, PREFIX)
    sweep = sweep and not bare.startswith(PREFIX)  # Hydra cannot sweep those, so a comma is text
    hint = types.get(bare)
    if get_origin(mapping := types.get(bare.rpartition(".")[0])) is dict:
        hint = get_args(mapping)[1]
    if entry := entry_type(types.get(bare.rsplit(".", 2)[0])):
        hint = field_types(entry).get(bare.rpartition(".")[2], hint)
    if hint is None and not any(known.startswith(f"{bare}.") for known in types):
        if bare.startswith("model."):  # it may be for a _target_, and is refused later if not
            return f"++{bare}={value}"
        if key == bare or bare.startswith(PREFIX):
            raise unknown_key(bare)
        return override  # it may be a group of the user's own
    if bare.startswith(PREFIX) and get_origin(hint) is list and value[:1] not in "[":
        return f"++{bare}=[{quote(value)}]"  # a shell line or a flag, which may hold commas
    # ++ sets a key whether or not it is there: a name in eval.sets, or one that holds null.
    return f"++{bare}={value if hint is None else _protect(value, hint, sweep)}"


def _protect(value: str, hint: Any, sweep: bool) -> str:
    """Quote text, so that `~`, `=`, spaces and `{*}` need no quotes of the user's."""
    if get_origin(hint) is list:
        if not value.startswith("["):
            return _quote(value, split=sweep) if sweep else f"[{_quote(value, split=True)}]"
        if re.fullmatch(r"\[[^][]+\]", value):
            return f"[{_quote(value[1:-1], split=True)}]"
    elif str in (kinds := [bare for bare, _ in alternatives(hint)]):
        if bool in kinds and value in ("true", "false"):
            return value
        return _quote(value, split=sweep)
    return value


def _quote(value: str, *, split: bool) -> str:
    if re.search(r"""(^|,)\s*['"]""", value) or _FUNCTION.fullmatch(value):
        return value
    pieces = [piece.strip() for piece in value.split(",")] if split else [value]
    return ",".join(piece if piece == "null" else quote(piece) for piece in pieces)


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
