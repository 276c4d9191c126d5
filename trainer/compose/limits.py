"""Size limits for configs and sweeps.

A few lines of YAML aliases, interpolations or ranges can expand to billions of values. Each check
here computes the expanded size without expanding anything, so such input is refused at once.
"""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import ChoiceSweep, Override, RangeSweep

from meshmoe.trainer.errors import UserError

MAX_FILE_BYTES = 256_000
MAX_VALUES = 10_000
MAX_DEPTH = 32
MAX_JOBS = 10_000
_CHARACTERS_PER_VALUE = 256  # a long string counts as several values
_INTERPOLATION = re.compile(r"\$\{\s*(?:oc\.select:\s*)?([\w.\[\]-]+)")


def require_small_yaml(file: Path, text: str) -> None:
    """Refuse YAML that is nested too deeply, or has too many values once its aliases expand."""
    anchor_sizes: dict[str, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # the anchor, and `count` at the start
    count = 0
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.AliasEvent):
            is_cycle = any(anchor == event.anchor for anchor, _ in open_collections)
            count += MAX_VALUES if is_cycle else anchor_sizes.get(event.anchor or "", 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchor_sizes[anchor or ""] = count - start
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // _CHARACTERS_PER_VALUE
            anchor_sizes[event.anchor or ""] = size
            count += size
        if count > MAX_VALUES or len(open_collections) > MAX_DEPTH:
            raise UserError(
                f"{file} is past the limit of {MAX_VALUES:,} values, with its aliases expanded, "
                f"or of {MAX_DEPTH} levels."
            )


def require_shallow(override: str) -> None:
    """Refuse an override whose brackets are nested too deeply for Hydra's recursive parser."""
    depth = 0
    for bracket in re.findall(r"[][{}()]", override):
        depth += 1 if bracket in "[{(" else -1
        if depth > MAX_DEPTH:
            key = override.partition("=")[0][:100]
            raise UserError(f"{key} is nested past the limit of {MAX_DEPTH} levels.")


def require_few_interpolations(values: dict[str, Any]) -> None:
    """Refuse a config that takes too many lookups to resolve. OmegaConf does not cache them."""
    lookups: dict[str, int] = {}  # by dotted key

    def count(key: str, value: Any) -> int:
        if key not in lookups:
            lookups[key] = 0  # this ends a cycle, which OmegaConf will report
            if isinstance(value, dict | list):
                children = value.items() if isinstance(value, dict) else enumerate(value)
                lookups[key] = sum(count(f"{key}.{name}", child) for name, child in children)
            elif isinstance(value, str):
                targets = (_target(values, key, name) for name in _INTERPOLATION.findall(value))
                nested = sum(1 + count(*target) for target in targets)
                lookups[key] = len(value) // _CHARACTERS_PER_VALUE + nested
        return lookups[key]

    if count("", values) > MAX_VALUES:
        raise UserError(f"The config's interpolations expand past the limit of {MAX_VALUES:,}.")


def _target(values: dict[str, Any], origin: str, reference: str) -> tuple[str, Any]:
    """Return the key and the value that `${reference}` at the key `origin` points to."""
    dots = len(reference) - len(reference.lstrip("."))  # leading dots make a reference relative
    path = origin.split(".")[1:-dots] if dots else []
    path += re.findall(r"[\w-]+", reference)
    node: Any = values
    for name in path:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(name) if isinstance(node, dict) else None
    return ".".join(["", *path]), node


def require_few_jobs(overrides: Iterable[Override], num_trials: int | None) -> None:
    """Refuse a search with too many trials or, without `num_trials`, a grid with too many jobs."""
    num_jobs = num_trials or math.prod(_num_choices(override.value()) for override in overrides)
    if num_jobs > MAX_JOBS:
        raise UserError(f"This sweep has {num_jobs:,} jobs, and the limit is {MAX_JOBS:,}.")


def _num_choices(value: Any) -> int:
    if isinstance(value, RangeSweep):
        return max(1, math.ceil(((value.stop or 0) - (value.start or 0)) / (value.step or 1)))
    return len(value.list) if isinstance(value, ChoiceSweep) else 1
