"""Finds runs, and reads what the page shows of each."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from meshmoe.trainer.checkpoint.history import existing_folder
from meshmoe.trainer.config.layout import Layout, resolve_layout
from meshmoe.trainer.config.parallel import ParallelConfig
from meshmoe.trainer.config.schema import flatten, parse
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.metrics.curves import Curves, read_curves
from meshmoe.trainer.metrics.folder import CONFIG, METRICS

_DEEPEST = 3  # a folder of sweeps, a sweep, a job


@dataclass(frozen=True)
class Run:
    name: str
    curves: Curves
    settings: dict[str, Any]  # by dotted key; empty if the config cannot be read
    layout: Layout | None

    @property
    def last_step(self) -> int:
        return int(self.curves.steps[-1]) if len(self.curves.steps) else 0

    @property
    def warnings(self) -> list[str]:
        unread = self.curves.unread_lines
        faults = {
            f"{METRICS} has {unread} line{'s' * (unread > 1)} cut off or unreadable": unread,
            f"{METRICS} has no rows": not len(self.curves.steps),
            f"{CONFIG} cannot be read": not self.settings,
        }
        return [text for text, found in faults.items() if found]


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if (folder / METRICS).is_file():
        yield folder
    with contextlib.suppress(OSError):
        for inner in sorted(folder.iterdir()) if depth else []:
            if inner.is_dir() and not inner.name.startswith("."):
                yield from _runs_in(inner, depth - 1)


def find_runs(paths: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Also returns the paths that hold none, as some of `runs/*` may not."""
    found: dict[Path, Path] = {}
    empty = []
    for text in paths:
        given, runs = Path(text), []
        if given.name == METRICS or not given.is_file():
            folder = existing_folder("RUN_DIR", given.parent if given.name == METRICS else given)
            runs = list(_runs_in(Path(os.path.normpath(folder)), _DEEPEST))
        empty += [text] * (not runs)
        found = {run.resolve(): run for run in reversed(runs)} | found
    if not found:
        raise UserError(f"RUN_DIR: there is no {METRICS} in or under {listed(empty)}.")
    return sorted(found.values()), empty


def _read_config(folder: Path) -> tuple[dict[str, Any], Layout | None]:
    config, layout = {}, None
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        config = yaml.load((folder / CONFIG).read_bytes(), loader)
    if not isinstance(config, dict):
        return {}, None
    with contextlib.suppress(UserError, KeyError):
        parallel = parse(ParallelConfig, config["parallel"])
        if (world := parallel.world_size) != "auto":
            layout = resolve_layout(world, world, parallel.sizes)
    return dict(flatten(config)), layout


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Named by the part of their paths that differs, best first."""
    shared = os.path.commonpath([folder.parent for folder in folders])
    runs = [
        Run(_readable(folder.relative_to(shared)), read_curves(folder), *_read_config(folder))
        for folder in folders
    ]

    def rank(run: Run) -> list[tuple[bool, float]]:
        losses = map(run.curves.last, ("eval_loss", "loss"))
        diverged = bool(np.isnan(run.curves.values["loss"][-1:]).any())
        return [(diverged, 0.0), *((loss is None, loss or 0.0) for loss in losses)]

    return sorted(runs, key=rank)


def _readable(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")
