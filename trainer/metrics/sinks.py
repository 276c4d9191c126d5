"""Where logged steps are kept."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from trainer.config.logger import LoggerConfig
from trainer.errors import UserError
from trainer.metrics.load import picture


class Sink(Protocol):
    def write(self, row: Mapping[str, Any]) -> None: ...

    def close(self, *, failed: bool) -> None: ...


def finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


class JsonLines:
    def __init__(self, path: Path) -> None:
        self._file = path.open("a", encoding="utf-8", buffering=1)

    def write(self, row: Mapping[str, Any]) -> None:
        """JSON has no NaN, so what is not finite is written as null."""
        self._file.write(json.dumps({key: finite(value) for key, value in row.items()}) + "\n")

    def flush_to_disk(self) -> None:
        os.fsync(self._file.fileno())

    def close(self, *, failed: bool) -> None:
        with contextlib.suppress(OSError):  # the write that failed has raised already
            self._file.close()


class Wandb:
    def __init__(
        self,
        logger: LoggerConfig,
        config: dict[str, Any],
        folder: Path,
        say: Callable[[str], None],
        run_id: str,
        new: bool,
    ) -> None:
        import wandb  # slow, and most runs do without it

        settings: dict[str, Any] = {
            "id": run_id,
            "resume": None if new else "allow",
            "allow_val_change": True,  # a resumed run's layout may differ
            "project": logger.project,
            "entity": logger.entity,
            "name": logger.name or folder.name,
            "group": logger.group,
            "tags": logger.tags,
            "config": config,
            "dir": folder,
            # Its console capture would redirect the stream that the progress bar draws on.
            "settings": {"console": "off"},
        }
        try:
            self._run = wandb.init(**settings)
        except (wandb.Error, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            try:
                self._run = wandb.init(**settings, mode="offline")
            except (wandb.Error, ValueError):
                raise UserError(f"logger: wandb refuses these settings: {cause}") from None
            say(f"warning: wandb logs offline, for `wandb sync` to upload later: {cause}")
        self._next_step = self._run.step

    def write(self, row: Mapping[str, Any]) -> None:
        import wandb

        if row["step"] < self._next_step:  # it has this one from before a crash, and would warn
            return
        values = dict(row)
        if "expert_load" in row:
            caption = "A row a layer, a column an expert. Blue: idle. White: even. Red: 4x or more."
            image = Image.fromarray(picture(row["expert_load"]))
            values["expert_load"] = wandb.Image(image, caption=caption)
        self._run.log(values, step=row["step"])

    def close(self, *, failed: bool) -> None:
        """Or a sweep's next job would join this run."""
        self._run.finish(exit_code=int(failed))
