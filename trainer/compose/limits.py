"""Refuses, before any work is done on them, configs and sweeps that expand past all real use."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import ChoiceSweep, Override, RangeSweep

from meshmoe.trainer.errors import UserError

MOST_FILE_BYTES, MOST_VALUES, MOST_DEPTH, MOST_JOBS = 256_000, 10_000, 32, 10_000
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?([\w.\[\]-]+)")


def require_small_yaml(file: Path, text: str) -> None:
    """Count a file's values as its aliases would expand them, without expanding any."""
    sizes: dict[str, int] = {}  # by anchor
    opened: list[tuple[str | None, int]] = []  # each anchor, with the count at its start
    count = 0
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.AliasEvent):
            is_cycle = any(anchor == event.anchor for anchor, _ in opened)
            count += MOST_VALUES if is_cycle else sizes.get(event.anchor or "", 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor or ""] = count - start
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor or ""] = size = 1 + len(event.value) // 256
            count += size
        if count > MOST_VALUES or len(opened) > MOST_DEPTH:
            raise UserError(
                f"{file} is past the limit of {MOST_VALUES:,} values, with its aliases expanded, "
                f"or of {MOST_DEPTH} levels."
            )


def require_shallow(override: str) -> None:
    depth = 0
    for bracket in re.findall(r"[][{}()]", override):
        if (depth := depth + (1 if bracket in "[{(" else -1)) > MOST_DEPTH:
            key = override.partition("=")[0][:100]
            raise UserError(f"{key} is nested past the limit of {MOST_DEPTH} levels.")


def require_few_interpolations(plain: dict[str, Any]) -> None:
    """Count the lookups that resolving `plain` takes. OmegaConf repeats each, however often."""
    costs: dict[str, int] = {}

    def cost(key: str, value: Any) -> int:
        if key not in costs:
            costs[key] = 0  # a cycle, which OmegaConf names
            if isinstance(value, dict | list):
                inner = value.items() if isinstance(value, dict) else enumerate(value)
                costs[key] = sum(cost(f"{key}.{name}", one) for name, one in inner)
            elif isinstance(value, str):
                targets = (_referred(plain, key, name) for name in _REFERENCE.findall(value))
                costs[key] = len(value) // 256 + sum(1 + cost(*target) for target in targets)
        return costs[key]

    if cost("", plain) > MOST_VALUES:
        raise UserError(f"The config's interpolations expand past the limit of {MOST_VALUES:,}.")


def _referred(plain: dict[str, Any], origin: str, reference: str) -> tuple[str, Any]:
    """Return the key and the value that a reference in the value of `origin` leads to."""
    dots = len(reference) - len(reference.lstrip("."))
    path = origin.split(".")[1:-dots] if dots else []
    path += re.findall(r"[\w-]+", reference)
    value: Any = plain
    for name in path:
        if isinstance(value, list):
            value = dict(zip(map(str, range(len(value))), value, strict=True))
        value = value.get(name) if isinstance(value, dict) else None
    return ".".join(["", *path]), value


def require_few_jobs(overrides: Iterable[Override], trials: int | None) -> None:
    """`trials` is the count that a search asks for. A grid has none."""
    jobs = trials or math.prod(_count(override.value()) for override in overrides)
    if jobs > MOST_JOBS:
        raise UserError(f"This sweep has {jobs:,} jobs, and the limit is {MOST_JOBS:,}.")


def _count(value: Any) -> int:
    if isinstance(value, RangeSweep):
        return max(1, math.ceil(((value.stop or 0) - (value.start or 0)) / (value.step or 1)))
    return len(value.list) if isinstance(value, ChoiceSweep) else 1
