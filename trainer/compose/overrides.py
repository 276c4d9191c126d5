"""Rewrites overrides as people type them into the form that Hydra's grammar accepts.

Hydra needs quotes round text that holds `~`, `=`, spaces or braces, and a `+` before a key that
the config does not have yet. The schema knows each key's type, so this file can add both:

    data.path=~/my corpus.txt    becomes    ++data.path='~/my corpus.txt'
    train.freeze=*.router        becomes    ++train.freeze=['*.router']
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, get_args, get_origin

from hydra.core.override_parser.types import Quote, QuotedString

from meshmoe.trainer.compose.limits import require_shallow
from meshmoe.trainer.compose.user_files import without_suffix
from meshmoe.trainer.config.schema import (
    entry_type,
    field_types,
    item_type,
    key_types,
    union_members,
    unknown_key,
)
from meshmoe.trainer.config.slurm import PREFIX, SlurmConfig
from meshmoe.trainer.errors import UserError

_HYDRA_FUNCTION = re.compile(r"(choice|range|glob|interval|sort|shuffle|tag|str)\(.*\)")


def normalise(override: str, groups: Collection[str], *, sweep: bool) -> str:
    """Return an override in Hydra's grammar. In a `sweep`, commas separate the jobs' values."""
    require_shallow(override)
    prefixed_key, equals, value = override.partition("=")
    key = prefixed_key.lstrip("+")
    if prefixed_key.startswith("~"):
        raise UserError(f"'{override}': keys and groups cannot be deleted. Set a value, or null.")
    if not equals:
        raise UserError(f"'{override}' is not an override. Write key=value, with no spaces.")
    if key in groups:  # every group is in the defaults list already, so Hydra would refuse a +
        return f"{key}={without_suffix(value)}"
    for_launcher = key.startswith(PREFIX)
    if key.startswith(("hydra.", "hydra/")) and not for_launcher:
        return override

    types = key_types() | key_types(SlurmConfig, PREFIX)
    annotation = _annotation(key, types)
    if annotation is None:
        is_section = any(known.startswith(f"{key}.") for known in types)
        # An unknown model key may be an argument of a `_target_`. If not, it is refused later.
        if is_section or key.startswith("model."):
            return f"++{key}={value}"
        if prefixed_key == key or for_launcher:
            raise unknown_key(key)
        return override  # with a +, it may select from a group that the user has added
    if for_launcher and get_origin(annotation) is list and value and value[0] != "[":
        return f"++{key}=[{quote(value)}]"  # one shell line or flag, which may hold commas
    # Hydra cannot sweep a launcher's settings, so a comma in one is always text.
    value = _quote_for_type(value, annotation, sweep=sweep and not for_launcher)
    # ++ sets a key whether or not it exists, such as a new name in eval.sets.
    return f"++{key}={value}"


def quote(text: str) -> str:
    """Quote and escape text for Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def _annotation(key: str, types: Mapping[str, Any]) -> Any:
    """Return the type of a key, or None if the schema does not have it."""
    parent, _, name = key.rpartition(".")
    annotation = types.get(key)
    if get_origin(types.get(parent)) is dict:  # such as eval.sets.NAME
        annotation = get_args(types[parent])[1]
    if entry := entry_type(types.get(key.rsplit(".", 2)[0])):  # such as data.sources.NAME.path
        annotation = field_types(entry).get(name, annotation)
    return annotation


def _quote_for_type(value: str, annotation: Any, *, sweep: bool) -> str:
    """Quote the value if its key takes text or a list. A list needs no brackets."""
    if item_type(annotation) and (sweep or "{" in value):  # Hydra's grammar takes these as they are
        return value
    if get_origin(annotation) is list:
        if not value.startswith("["):
            items = _quote_items(value, split=True)
            return items if sweep else f"[{items}]"
        if re.fullmatch(r"\[[^][]+\]", value):  # one list, with none nested in it
            return f"[{_quote_items(value[1:-1], split=True)}]"
        return value
    accepted = [kind for kind, _ in union_members(annotation)]
    if str not in accepted or (bool in accepted and value in ("true", "false")):
        return value
    return _quote_items(value, split=sweep)


def _quote_items(value: str, *, split: bool) -> str:
    """Quote the value, or each of its comma-separated items, unless the user has used quotes."""
    if re.search(r"""(^|,)\s*['"]""", value) or _HYDRA_FUNCTION.fullmatch(value):
        return value
    items = [item.strip() for item in value.split(",")] if split else [value]
    return ",".join(item if item == "null" else quote(item) for item in items)
