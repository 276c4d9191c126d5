"""A run's folder: the names of its files, how it is created, and the run's wandb id."""

import contextlib
import itertools
import json
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import replace_file
from meshmoe.trainer.stores import Location, absolute, require_writable

CONFIG = "config.yaml"
LOG = "train.log"
METRICS = "metrics.jsonl"
UNDONE = "metrics.undone.jsonl"  # the rows of steps that a resume has run again
IDENTITY = "run.json"
SUBMITTED = "slurm.json"
REQUEUED = ".requeued"
SWEPT = ".swept"  # in a sweep's folder: the keys after which its jobs are named


def require_usable(run_dir: str | None, *, has_checkpoints: bool) -> None:
    """Refuse a folder that cannot be written, or in which unrelated files would be overwritten."""
    folder = absolute(run_dir or "runs", "run_dir")
    if isinstance(folder, Path):
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(
                f"run_dir: {existing} is not a folder that can be written. Choose another."
            )
    else:
        require_writable("run_dir", folder)
    if run_dir is None or has_checkpoints or (folder / IDENTITY).exists():
        return
    for name in (CONFIG, METRICS):
        if (folder / name).exists():
            raise UserError(f"run_dir: the run would overwrite {folder / name}. Choose another.")


def create(run_dir: str | None, suffix: str = "") -> Location:
    """Create `run_dir`, or else a new folder, and return its absolute path. Call it on one rank."""
    if run_dir is None:
        return create_new(suffix)
    if isinstance(folder := absolute(run_dir, "run_dir"), Path):  # a store has no folders to make
        with _making_folders():
            folder.mkdir(parents=True, exist_ok=True)
    return folder


def create_new(suffix: str) -> Path:
    """Create a folder under `runs/` that is named after the time, with `suffix`.

    It gets a number too if another run started in the same second.
    """
    with _making_folders():
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S") + suffix
        for attempt in itertools.count(1):
            folder = Path("runs", stamp if attempt == 1 else f"{stamp}_{attempt}")
            try:
                folder.mkdir(parents=True)
                break
            except FileExistsError:
                continue
    return folder.absolute()


@contextlib.contextmanager
def _making_folders() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"run_dir: cannot make {error.filename}: {error.strerror}.") from None


def ensure_wandb_id(folder: Path, known: str | None) -> tuple[str, bool]:
    """Return the run's wandb id, and whether it is new. `known` is the checkpoint's, if any.

    The id is on disk before anything is logged, so a run that crashes keeps it.
    """
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((folder / IDENTITY).read_bytes())["wandb_id"]), False
    run_id = known or secrets.token_hex(6)
    replace_file(folder / IDENTITY, json.dumps({"wandb_id": run_id}).encode() + b"\n")
    return run_id, known is None
