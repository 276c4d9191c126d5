"""Where a sweep's job goes, and what wandb calls it."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from meshmoe.trainer.config.run import RunConfig

_MOST_BYTES = 120  # wandb takes 128 for a group


def label(swept: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in swept.items())


def folder_name(text: str) -> str:
    """A text that had to be changed gets a hash, or `a/b` and `a_b` would share a folder."""
    safe = re.sub(r"[^\w.,=+-]+", "_", text)
    if safe == text and len(text.encode()) <= _MOST_BYTES:
        return text
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return f"{safe.encode()[: _MOST_BYTES - 9].decode(errors='ignore')}~{digest}"


def placed(config: RunConfig, swept: Mapping[str, str], sweep: Path) -> RunConfig:
    """With nothing swept, the one job's folder is the parent itself."""
    parent = Path(config.run_dir).absolute() if config.run_dir else sweep
    name = label({key: value for key, value in swept.items() if key != "run_dir"})
    logger = config.logger
    if logger.kind == "wandb" and swept:
        own = logger.name if "logger.name" in swept else f"{logger.name or ''} {name}".strip()
        group = logger.group or folder_name(sweep.name)
        logger = replace(logger, name=own or None, group=group)
    return replace(config, run_dir=str(parent / folder_name(name)), logger=logger)
