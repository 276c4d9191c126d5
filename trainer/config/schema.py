"""Parses plain data into the config dataclasses, and describes what each key takes.

`parse` walks the sections, and pydantic validates one value at a time, so that every error names
a dotted key. OmegaConf's structured configs are not used: they have no `Literal` and no unions,
and they refuse `1e4` for a count.
"""

import contextlib
import dataclasses
import functools
import json
import operator
import os
import re
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import pydantic
import yaml
from annotated_types import Ge, Gt, Le, Lt

from meshmoe.models.config import RopeConfig
from meshmoe.models.config.fields import (
    ON_RESUME,
    IsPath,
    NoEffect,
    OnResume,
    OrUrl,
)
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.slurm import PREFIX, SlurmConfig
from meshmoe.trainer.errors import NoEffectError, UserError, listed, nearest
from meshmoe.trainer.stores import require_local, require_no_credentials

T = TypeVar("T")

_RULES = pydantic.ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
_NOUNS = {
    int: "an integer",
    float: "a number",
    str: "text",
    bool: "true or false",
    Any: "any value",
    type(None): "null",
}


def field_types(cls: type) -> dict[str, Any]:
    """Return the type of each of a dataclass's fields, with its annotations."""
    return typing.get_type_hints(cls, include_extras=True)


@functools.cache
def key_types(cls: type = RunConfig, prefix: str = "") -> dict[str, Any]:
    """Return the type of every dotted key that holds a value rather than a section."""
    keys: dict[str, Any] = {}
    for name, hint in field_types(cls).items():
        is_section = dataclasses.is_dataclass(hint)
        if is_section:
            keys |= key_types(hint, f"{prefix}{name}.")
        else:
            keys[prefix + name] = hint
    return keys


@functools.cache
def resume_rules(
    cls: type = RunConfig, prefix: str = "", inherited: OnResume | None = None
) -> dict[str, OnResume]:
    """Return every dotted key's resume rule. A key that declares none inherits its section's."""
    rules: dict[str, OnResume] = {}
    hints = field_types(cls)
    for field in dataclasses.fields(cls):
        key, rule = prefix + field.name, field.metadata.get(ON_RESUME, inherited)
        if dataclasses.is_dataclass(hints[field.name]):
            rules |= resume_rules(hints[field.name], f"{key}.", rule)
        elif rule is None:
            raise TypeError(f"Declare {key} with free(), reported() or fixed().")
        else:
            rules[key] = rule
    return rules


def entry_type(hint: Any) -> Any:
    """Return the dataclass `X` of a `dict[str, X]`, as in `data.sources`, or else None."""
    if get_origin(hint) is dict and dataclasses.is_dataclass(get_args(hint)[1]):
        return get_args(hint)[1]
    return None


def item_type(hint: Any) -> Any:
    """Return the dataclass `X` of a `list[X]`, as in `callbacks`, or else None."""
    if get_origin(hint) is list and dataclasses.is_dataclass(get_args(hint)[0]):
        return get_args(hint)[0]
    return None


def to_plain(config: Any) -> dict[str, Any]:
    """Return a config as nested dicts of what JSON and YAML can hold."""
    return json.loads(json.dumps(dataclasses.asdict(config)))


def by_key(plain: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Look up dotted keys in nested dicts, leaving out those that are missing."""
    found = {}
    for key in keys:
        with contextlib.suppress(KeyError, TypeError):
            found[key] = functools.reduce(operator.getitem, key.split("."), plain)
    return found


def set_keys(plain: dict[str, Any], values: Mapping[str, Any]) -> None:
    """Set dotted keys in nested dicts, in place."""
    for key, value in values.items():
        *sections, name = key.split(".")
        with contextlib.suppress(AttributeError, TypeError):  # `parse` reports a non-section
            place = plain
            for inner in sections:
                place = place.setdefault(inner, {})
            place[name] = value


def escaped(value: Any) -> Any:
    """Escape `${` in every string, so that Hydra reads it back without interpolating."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, dict):
        return {key: escaped(inner) for key, inner in value.items()}
    return list(map(escaped, value)) if isinstance(value, list) else value


def to_yaml(plain: Any) -> str:
    """Return YAML that Hydra reads back as `plain`."""
    return yaml.safe_dump(escaped(plain), sort_keys=False, allow_unicode=True)


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested dicts as (dotted key, value)."""
    if not isinstance(value, Mapping):
        yield key, value
        return
    for name, inner in value.items():
        yield from flatten(inner, f"{key}.{name}" if key else str(name))


def parse(cls: type[T], values: Any, prefix: str = "") -> T:
    """Build a `cls` from nested dicts, or raise `UserError`. Missing keys take their defaults."""
    hints = field_types(cls)
    if not isinstance(values, Mapping):
        raise UserError(
            f"{prefix[:-1]} is a section, and cannot be {json.dumps(values)}. "
            f"Set one of its keys: {listed(hints)}."
        )
    if values.get("_target_") and "_target_" in hints:
        # Unknown keys beside a `_target_` are arguments for the user's class.
        extra = {name: value for name, value in values.items() if name not in hints}
        values = {name: value for name, value in values.items() if name in hints}
        arguments = _validate(f"{prefix}arguments", hints["arguments"], values.get("arguments", {}))
        values["arguments"] = arguments | extra
    if cls is RopeConfig and values.get("scaling", {}) is None:  # as transformers writes it
        values = {**values, "scaling": {}}
    fields = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in hints:
            # Report the full key that the user typed, and not only its first unknown part.
            while isinstance(value, Mapping) and value:
                inner, value = next(iter(value.items()))
                key = f"{key}.{inner}"
            raise unknown_key(key)
        if dataclasses.is_dataclass(hints[name]):
            fields[name] = parse(hints[name], value, f"{key}.")
        elif (entry := entry_type(hints[name])) and isinstance(value, Mapping):
            fields[name] = {str(n): parse(entry, one, f"{key}.{n}.") for n, one in value.items()}
        elif item := item_type(hints[name]):
            fields[name] = _parse_targets(item, value, key)
        else:
            fields[name] = _validate(key, hints[name], value)
    try:
        return cls(**fields)
    except NoEffect as error:
        raise NoEffectError(str(error), error.key) from None
    except ValueError as error:
        raise UserError(str(error)) from None


def _parse_targets(cls: type[T], value: Any, key: str) -> list[T]:
    """Parse a list of classes, each a name or a mapping. A single one needs no brackets."""
    parsed = []
    for index, entry in enumerate(value if isinstance(value, list) else [value]):
        section = {"_target_": entry} if isinstance(entry, str) else entry
        if not (isinstance(section, Mapping) and section.get("_target_")):
            raise UserError(
                f"{key} cannot hold {json.dumps(entry, default=str)}. Each entry is module.Class, "
                f"or {{_target_: module.Class, ARGUMENT: VALUE}}. For none, use {key}=[]."
            )
        parsed.append(parse(cls, section, f"{key}[{index}]."))
    return parsed


def validate_key(key: str, value: Any) -> Any:
    """Return `value` converted to the type of the dotted `key`, or raise `UserError`."""
    return _validate(key, key_types()[key], value)


def unknown_key(key: str) -> UserError:
    """Return the error for a key that does not exist, with the nearest ones that do."""
    keys = key_types()
    same_end = [other for other in keys if other.rpartition(".")[2] == key.rpartition(".")[2]]
    sections = {other.partition(".")[0] for other in keys}
    near = same_end or nearest(key, {*keys, *sections})
    hint = f"Did you mean {' or '.join(near)}? " if near else ""
    if entry := entry_type(keys.get(key.rsplit(".", 2)[0])):
        return UserError(f"Unknown key '{key}'. Each has {describe(entry)}.")
    if key.startswith(PREFIX):
        near = nearest(key.removeprefix(PREFIX), field_types(SlurmConfig))
        hint = f"Did you mean {PREFIX}{near[0]}? " if near else ""
        flags = f"Any sbatch flag can be set as {PREFIX}additional_parameters.FLAG."
        return UserError(f"Unknown key '{key}'. {hint}{flags}")
    return UserError(f"Unknown key '{key}'. {hint}--help lists the keys.")


def union_members(hint: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yield the members of a union, each as its bare type and its annotations."""
    union = get_origin(hint) in (typing.Union, types.UnionType)
    for member in get_args(hint) if union else [hint]:
        if get_origin(member) is Annotated:
            yield get_args(member)[0], get_args(member)[1:]
        else:
            yield member, ()


def describe(hint: Any) -> str:
    """Return a type in words, such as `an integer ≥ 1 or null`."""
    return " or ".join(_describe(bare, annotations) for bare, annotations in union_members(hint))


def _describe(bare: Any, annotations: tuple[Any, ...]) -> str:
    origin, args = get_origin(bare), get_args(bare)
    if origin is Literal:
        return " or ".join(map(str, args))
    if item_type(bare):
        return "a list of classes"
    if origin is list:
        return f"a list of {describe(args[0])}"
    if origin is tuple:
        return f"a list of {len(args)}, each {describe(args[0])}"
    if dataclasses.is_dataclass(bare):
        return " and ".join(f"a `{field.name}`" for field in dataclasses.fields(bare))
    if origin is dict:
        return f"names, each with {describe(args[1])}"
    if IsPath in annotations:
        return "a path or a URL" if OrUrl in annotations else "a path"
    signs = {Ge: "≥", Gt: ">", Le: "≤", Lt: "<"}
    bounds = [
        f"{signs[type(bound)]} {dataclasses.astuple(bound)[0]}"
        for bound in annotations
        if type(bound) in signs
    ]
    return f"{_NOUNS[bare]} {' and '.join(bounds)}".strip()


@functools.cache
def _adapter(spelling: str, hint: Any) -> pydantic.TypeAdapter[Any]:
    """Return a validator for `hint`.

    Unions in different orders compare equal, but may parse a value differently. `spelling` keeps
    them apart in the cache.
    """
    return pydantic.TypeAdapter(hint, config=_RULES)


def _validate(key: str, hint: Any, value: Any) -> Any:
    bare_types = [bare for bare, _ in union_members(hint)]
    if get_origin(hint) is list and isinstance(value, str):
        value = [value]  # a single pattern needs no brackets
    try:
        if isinstance(value, bool) and bool not in bare_types:  # pydantic would take it for 1
            raise ValueError
        value = _adapter(repr(hint), hint).validate_python(value)
    except ValueError:
        shown = json.dumps(value, ensure_ascii=False, default=str)
        raise UserError(f"{key} cannot be {shown}. It takes {describe(hint)}.") from None
    return _expand_paths(key, hint, value)


def _expand_paths(key: str, hint: Any, value: Any) -> Any:
    """Expand `~` in each path. Refuse a URL with credentials, or for a key that takes none."""
    if isinstance(value, dict) and get_origin(hint) is dict:
        inner = get_args(hint)[1]
        return {name: _expand_paths(f"{key}.{name}", inner, one) for name, one in value.items()}
    is_path = any(IsPath in annotations for _, annotations in union_members(hint))
    if is_path and isinstance(value, str):
        takes_url = any(OrUrl in annotations for _, annotations in union_members(hint))
        (require_no_credentials if takes_url else require_local)(key, value)
        return os.path.expanduser(value)  # noqa: PTH111 (Path's raises on an unknown user)
    return value
