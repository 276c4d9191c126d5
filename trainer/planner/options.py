"""Parses the `+key=value` options of `meshmoe plan`, which are no part of a run's config."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from meshmoe.trainer.errors import UserError, nearest
from meshmoe.trainer.stores import require_local

HELP = """options:
  +json=FILE       write the layouts that fit as a list, best first
  +measure=N       run the best N for a few steps here, and rank them by that
  +rehearse=true   trace the best one's step, as one rank of the full world
  +calibrate=FILE  only measure this machine, or a launcher's ranks, for cluster.calibration
"""


class Options(NamedTuple):
    json: Path | None = None
    measure: int = 0
    rehearse: bool = False
    calibrate: Path | None = None


def _writable_file(key: str, text: str) -> Path:
    require_local(f"+{key}", text)
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's raises on an unknown user)
    try:
        existing = next(folder for folder in path.parents if folder.exists())
        usable = not path.is_dir() and existing.is_dir() and os.access(existing, os.W_OK)
    except (OSError, StopIteration):
        usable = False
    if not (text and usable):
        raise UserError(f"+{key} takes a file that can be written, not '{text}'.")
    return path


def _parse_value(key: str, text: str) -> object:
    if key == "rehearse":
        if text.lower() not in ("true", "false"):
            raise UserError(f"+rehearse takes true or false, not '{text}'.")
        return text.lower() == "true"
    if key == "measure":
        if not text.isdecimal():
            raise UserError(f"+measure takes how many layouts to run, such as 3, not '{text}'.")
        return int(text)
    return _writable_file(key, text)


def split_options(argv: Sequence[str]) -> tuple[Options, list[str]]:
    """Return the command's options, and the remaining arguments, which are for Hydra."""
    options, rest = Options(), []
    for word in argv:
        key, _, text = word.lstrip("+").partition("=")
        if key in Options._fields:
            options = options._replace(**{key: _parse_value(key, text)})  # type: ignore[arg-type]
        elif word.startswith("+") and (meant := nearest(key, Options._fields, 1, cutoff=0.75)):
            raise UserError(f"Unknown option +{key}. Did you mean +{meant[0]}?")
        else:
            rest.append(word)
    if options.calibrate and options._replace(calibrate=None) != Options():
        raise UserError("+calibrate only measures. Then plan with cluster.calibration=FILE.")
    return options, rest
