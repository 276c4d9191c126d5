"""A run's folder."""

import itertools
import os
import time
from pathlib import Path

from trainer.errors import UserError

CONFIG, LOG, METRICS = "config.yaml", "train.log", "metrics.jsonl"


def require_free(run_dir: str | None) -> None:
    """Refuse a folder that cannot be written, or in which something would be overwritten."""
    folder = Path(run_dir or "runs").absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"run_dir: {existing} is not a folder that can be written. Choose another.")
    if run_dir is None:
        return
    metrics = folder / METRICS
    if metrics.exists() and metrics.stat().st_size:
        raise UserError(f"run_dir: {folder} already holds a run. Choose another, or delete it.")
    if (folder / CONFIG).exists() and not metrics.exists():
        raise UserError(f"run_dir: the run would overwrite {folder / CONFIG}. Choose another.")


def create(run_dir: str | None) -> Path:
    """Only one rank calls this. Runs that start in the same second get folders of their own."""
    try:
        if run_dir is not None:
            Path(run_dir).mkdir(parents=True, exist_ok=True)
            return Path(run_dir).absolute()
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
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
