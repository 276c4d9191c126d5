"""One Weights & Biases run."""

import json
import os
import ssl
import sys
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import wandb
from PIL import Image

from meshmoe.trainer.metrics.folder import METRICS
from meshmoe.trainer.metrics.loggers.protocol import NEW_RUN_ID, Start
from meshmoe.trainer.metrics.picture import CAPTION, picture

_SECONDS_TO_REACH, _SECONDS_TO_INIT = 5.0, 20.0


def _require_server(url: str) -> None:
    """wandb itself would try for minutes."""
    try:
        urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), None, _SECONDS_TO_REACH)
    except urllib.error.HTTPError:
        pass  # it is there
    except OSError as error:
        reason = getattr(error, "reason", error)
        if not isinstance(reason, ssl.SSLError):  # wandb has certificates of its own
            raise ConnectionError(f"{url} cannot be reached ({reason})") from None


class Writer:
    def __init__(self, start: Start) -> None:
        self._start, sys.argv = start, start.argv
        if start.offline:
            os.environ["WANDB_MODE"] = "offline"
        if (settings := wandb.setup().settings).mode not in ("offline", "dryrun", "disabled"):
            _require_server(settings.base_url)
        self._open(start)

    def _open(self, start: Start) -> None:
        logger = start.config["logger"]
        self._run = wandb.init(
            id=start.run_id,
            resume=None if start.new else "allow",
            allow_val_change=True,  # a resumed run's layout may differ
            project=logger["project"],
            entity=logger["entity"],
            name=logger["name"] or Path(start.folder).name,
            group=logger["group"],
            tags=logger["tags"],
            config=start.config,
            dir=start.folder,
            settings={
                "console": "off",
                "init_timeout": _SECONDS_TO_INIT,
                "program": start.argv[0],
                "x_stats_pid": os.getppid(),
            },
        )
        self._next_step = self._run.step

    def _start_over(self, run_id: str, step: int) -> None:
        """Leave the abandoned curve to the old run, and give the new one the rows before `step`."""
        self._run.tags = (*(self._run.tags or ()), "abandoned")
        self._run.finish()
        self._open(self._start._replace(run_id=run_id, new=True))
        with Path(self._start.folder, METRICS).open("rb") as lines:
            for row in map(json.loads, lines):
                if row["step"] >= step:
                    break
                self.write({key: value for key, value in row.items() if value is not None})

    def write(self, row: dict[str, Any]) -> None:
        if NEW_RUN_ID in row:
            self._start_over(row.pop(NEW_RUN_ID), row["step"])
        if row["step"] < self._next_step:  # it has this one from before a crash, and would warn
            return
        if "expert_load" in row:
            image = Image.fromarray(picture(row["expert_load"]))
            row["expert_load"] = wandb.Image(image, caption=CAPTION)
        self._run.log(row, step=row["step"])

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
