"""Finds runs, and reads what the page shows of each."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from meshmoe.trainer.checkpoint.history import CHECKPOINTS, existing_folder
from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.config.parallel import ParallelConfig
from meshmoe.trainer.config.schema import flatten, parse
from meshmoe.trainer.config.vision_plan import VisionPlanConfig
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.metrics.folder import CONFIG, METRICS
from meshmoe.trainer.metrics.jsonl import Curves, read_curves
from meshmoe.trainer.stores import Location, absolute, common_folder, reading_from

_MAX_DEPTH = 3  # a folder of sweeps, a sweep, a job


@dataclass(frozen=True)
class Run:
    """What the page shows of one run."""

    name: str
    curves: Curves
    settings: dict[str, Any]  # by dotted key; empty if the config cannot be read
    layout: Layout | None  # the decoder's
    vision_plan: VisionPlanConfig | None  # None: the model has no vision encoder

    @property
    def last_step(self) -> int:
        return int(self.curves.steps[-1]) if len(self.curves.steps) else 0

    @property
    def warnings(self) -> list[str]:
        """What could not be read of the run's files."""
        warnings = []
        if unread := self.curves.unread_lines:
            noun = "line" if unread == 1 else "lines"
            warnings.append(f"{METRICS} has {unread} {noun} cut off or unreadable")
        if not len(self.curves.steps):
            warnings.append(f"{METRICS} has no rows")
        if not self.settings:
            warnings.append(f"{CONFIG} cannot be read")
        return warnings


def _runs_in(folder: Location, depth: int) -> Iterator[Location]:
    if isinstance(folder, Path):
        is_run, folders = (folder / METRICS).is_file(), list[Location]()
        with contextlib.suppress(OSError):
            folders += [inner for inner in folder.iterdir() if inner.is_dir()]
    else:  # from one listing: fsspec's `isfile` would take an error for a missing file
        with reading_from(folder):
            _, names, files = next(folder.fs.walk(folder.path, on_error="raise"))
        is_run, folders = METRICS in files, [folder / n for n in names if n != CHECKPOINTS]
    if is_run:
        yield folder
    for inner in sorted(folders, key=str) if depth else []:
        if not inner.name.startswith("."):
            yield from _runs_in(inner, depth - 1)


def find_runs(paths: Sequence[str]) -> tuple[list[Location], list[str]]:
    """Return the run folders in or under `paths`, and the paths that hold no run.

    Those are no error unless all are: `runs/*` may match a job that is still queued.
    """
    found: dict[Location, Location] = {}
    empty = []
    for text in paths:
        given, runs = absolute(text, "RUN_DIR"), []
        if given.name == METRICS or not given.is_file():
            folder = existing_folder("RUN_DIR", given.parent if given.name == METRICS else given)
            if isinstance(folder, Path):
                folder = Path(os.path.normpath(folder))
            runs = list(_runs_in(folder, _MAX_DEPTH))
        if not runs:
            empty.append(text)
        for run in runs:  # one that is reached by two paths keeps the first
            found.setdefault(run.resolve(), run)
    if not found:
        raise UserError(f"RUN_DIR: there is no {METRICS} in or under {listed(empty)}.")
    return sorted(found.values(), key=lambda run: str(run).split("/")), empty


def _read_config(folder: Location) -> tuple[dict[str, Any], Layout | None, VisionPlanConfig | None]:
    """Return a run's settings by dotted key, and its layouts, as far as they can be read."""
    config, layout, vision_plan = {}, None, None
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        config = yaml.load((folder / CONFIG).read_bytes(), loader)
    if not isinstance(config, dict):
        return {}, None, None
    settings = dict(flatten(config))
    with contextlib.suppress(UserError, KeyError):
        parallel = parse(ParallelConfig, config["parallel"])
        plan = parse(VisionPlanConfig, config.get("vision_plan", {}))
        if (world := parallel.world_size) != "auto":
            layout = plan.decoder_layout(world, world, parallel.sizes)
            if settings.get("model.vision.num_layers") and plan.encoder_layout(layout):
                vision_plan = plan
    return settings, layout, vision_plan


def read_runs(folders: Sequence[Location]) -> list[Run]:
    """Read the runs, best first. Each is named by the part of its path that differs."""
    shared = common_folder(folder.parent for folder in folders)
    runs = [
        Run(
            _readable(str(folder).removeprefix(shared).lstrip("/")),
            read_curves(folder),
            *_read_config(folder),
        )
        for folder in folders
    ]
    return sorted(runs, key=_ranking)


def _ranking(run: Run) -> tuple[bool, list[float]]:
    """Order by evaluation loss, then training loss. A run that ended non-finite comes last."""
    diverged = run.last_step in run.curves.steps_without_loss()
    losses = map(run.curves.last, ("eval_loss", "loss"))
    return diverged, [np.inf if loss is None else loss for loss in losses]


def _readable(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")
