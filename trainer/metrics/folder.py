"""A run's folder: the names of its files, how it is created, and the run's wandb id."""

import contextlib
import itertools
import json
import os
import secrets
import time
from pathlib import Path

from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import replace_file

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
    folder = Path(run_dir or "runs").absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"run_dir: {existing} is not a folder that can be written. Choose another.")
    if run_dir is None or has_checkpoints or (folder / IDENTITY).exists():
        return
    for name in (CONFIG, METRICS):
        if (folder / name).exists():
            raise UserError(f"run_dir: the run would overwrite {folder / name}. Choose another.")


def create(run_dir: str | None, suffix: str = "") -> Path:
    """Create `run_dir`, or else a new folder under `runs/`, and return its absolute path.

    Call it on one rank only. A new folder is named after the time, with `suffix`, and gets a
    number too if another run started in the same second.
    """
    try:
        if run_dir is not None:
            Path(run_dir).mkdir(parents=True, exist_ok=True)
            return Path(run_dir).absolute()
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S") + suffix
        for attempt in itertools.count(1):
            folder = Path("runs", stamp if attempt == 1 else f"{stamp}_{attempt}")
            try:
                folder.mkdir(parents=True)
                break
            except FileExistsError:
                continue
        return folder.absolute()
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
