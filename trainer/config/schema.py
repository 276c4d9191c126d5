"""Turns plain data into the typed dataclasses, and says what each key takes.

OmegaConf's own typing has no `Literal` and no unions, and refuses `1e4` for a count.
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
)
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.slurm import PREFIX, SlurmConfig
from meshmoe.trainer.errors import IdleKey, UserError, listed, nearest, require_local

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
    return typing.get_type_hints(cls, include_extras=True)


@functools.cache
def key_types(cls: type = RunConfig, prefix: str = "") -> dict[str, Any]:
    """Every dotted key that holds a value, with its type."""
    keys: dict[str, Any] = {}
    for name, hint in field_types(cls).items():
        nested = dataclasses.is_dataclass(hint)
        keys |= key_types(hint, f"{prefix}{name}.") if nested else {f"{prefix}{name}": hint}
    return keys


@functools.cache
def resume_rules(
    cls: type = RunConfig, prefix: str = "", inherited: OnResume | None = None
) -> dict[str, OnResume]:
    """Every dotted key, with whether a resumed run may change it. A key must have a rule."""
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
    """For a key that holds sections under names of the user's, their dataclass."""
    named = get_origin(hint) is dict and dataclasses.is_dataclass(get_args(hint)[1])
    return get_args(hint)[1] if named else None


def to_plain(config: Any) -> dict[str, Any]:
    """Only what JSON and YAML can hold."""
    return json.loads(json.dumps(dataclasses.asdict(config)))


def by_key(plain: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """The values of those dotted keys that nested dicts hold."""
    found = {}
    for key in keys:
        with contextlib.suppress(KeyError, TypeError):
            found[key] = functools.reduce(operator.getitem, key.split("."), plain)
    return found


def set_keys(plain: dict[str, Any], values: Mapping[str, Any]) -> None:
    """Put dotted keys into nested dicts."""
    for key, value in values.items():
        *sections, name = key.split(".")
        with contextlib.suppress(AttributeError, TypeError):  # no section: parsing will say so
            place = plain
            for inner in sections:
                place = place.setdefault(inner, {})
            place[name] = value


def escaped(value: Any) -> Any:
    """Return plain data in which Hydra finds no interpolation: it reads every text back as is."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, dict):
        return {key: escaped(inner) for key, inner in value.items()}
    return list(map(escaped, value)) if isinstance(value, list) else value


def to_yaml(plain: Any) -> str:
    return yaml.safe_dump(escaped(plain), sort_keys=False, allow_unicode=True)


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        yield key, value
        return
    for name, inner in value.items():
        yield from flatten(inner, f"{key}.{name}" if key else str(name))


def parse(cls: type[T], values: Any, prefix: str = "") -> T:
    """A `cls` from nested dicts. Keys that are left out take their defaults."""
    hints = field_types(cls)
    if not isinstance(values, Mapping):
        raise UserError(
            f"{prefix[:-1]} is a section, and cannot be {json.dumps(values)}. "
            f"Set one of its keys: {listed(hints)}."
        )
    if values.get("_target_") and "_target_" in hints:
        theirs = {name: value for name, value in values.items() if name not in hints}
        values = {name: value for name, value in values.items() if name in hints}
        values["arguments"] = key_value(f"{prefix}arguments", values.get("arguments", {})) | theirs
    if cls is RopeConfig and values.get("scaling", {}) is None:  # as transformers writes it
        values = {**values, "scaling": {}}
    fields = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in hints:
            while isinstance(value, Mapping) and value:
                inner, value = next(iter(value.items()))
                key = f"{key}.{inner}"
            raise unknown_key(key)
        if dataclasses.is_dataclass(hints[name]):
            fields[name] = parse(hints[name], value, f"{key}.")
        elif (entry := entry_type(hints[name])) and isinstance(value, Mapping):
            fields[name] = {str(n): parse(entry, one, f"{key}.{n}.") for n, one in value.items()}
        else:
            fields[name] = _value(key, hints[name], value)
    try:
        return cls(**fields)
    except NoEffect as error:
        raise IdleKey(str(error), error.key) from None
    except ValueError as error:
        raise UserError(str(error)) from None


def key_value(key: str, value: Any) -> Any:
    """One key of the run's config, checked."""
    return _value(key, key_types()[key], value)


def unknown_key(key: str) -> UserError:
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


def alternatives(hint: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """The members of a union, each as its bare type and its annotations."""
    union = get_origin(hint) in (typing.Union, types.UnionType)
    for member in get_args(hint) if union else [hint]:
        annotated = get_origin(member) is Annotated
        yield (get_args(member)[0], get_args(member)[1:]) if annotated else (member, ())


def describe(hint: Any) -> str:
    return " or ".join(_describe(bare, notes) for bare, notes in alternatives(hint))


def _describe(bare: Any, notes: tuple[Any, ...]) -> str:
    origin, args = get_origin(bare), get_args(bare)
    if origin is Literal:
        return " or ".join(map(str, args))
    if origin is list:
        return f"a list of {describe(args[0])}"
    if origin is tuple:
        return f"a list of {len(args)}, each {describe(args[0])}"
    if dataclasses.is_dataclass(bare):
        return " and ".join(f"a `{field.name}`" for field in dataclasses.fields(bare))
    if origin is dict:
        return f"names, each with {describe(args[1])}"
    if IsPath in notes:
        return "a path"
    signs = {Ge: "≥", Gt: ">", Le: "≤", Lt: "<"}
    bounds = [f"{signs[type(n)]} {dataclasses.astuple(n)[0]}" for n in notes if type(n) in signs]
    return f"{_NOUNS[bare]} {' and '.join(bounds)}".strip()


@functools.cache
def _adapter(spelling: str, hint: Any) -> pydantic.TypeAdapter[Any]:
    """Unions in another order are equal, and may read a value differently: hence `spelling`."""
    return pydantic.TypeAdapter(hint, config=_RULES)


def _value(key: str, hint: Any, value: Any) -> Any:
    bare_types = [bare for bare, _ in alternatives(hint)]
    if get_origin(hint) is list and isinstance(value, str):
        value = [value]
    try:
        if isinstance(value, bool) and bool not in bare_types:  # pydantic would take it for 1
            raise ValueError
        value = _adapter(repr(hint), hint).validate_python(value)
    except ValueError:
        shown = json.dumps(value, ensure_ascii=False, default=str)
        raise UserError(f"{key} cannot be {shown}. It takes {describe(hint)}.") from None
    return _with_paths(key, hint, value)


def _with_paths(key: str, hint: Any, value: Any) -> Any:
    """Expand `~` in each path, and refuse a URL."""
    if isinstance(value, dict) and get_origin(hint) is dict:
        inner = get_args(hint)[1]
        return {name: _with_paths(f"{key}.{name}", inner, one) for name, one in value.items()}
    if isinstance(value, str) and any(IsPath in notes for _, notes in alternatives(hint)):
        require_local(key, value)
        return os.path.expanduser(value)  # noqa: PTH111 (Path's raises on an unknown user)
    return value
