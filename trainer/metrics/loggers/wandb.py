"""Writes a run's metrics to Weights & Biases."""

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
from meshmoe.trainer.metrics.jsonl import ANSWERS
from meshmoe.trainer.metrics.load import CAPTION, heatmap
from meshmoe.trainer.metrics.loggers.process import NEW_RUN_ID, RunInfo

_REACH_SECONDS = 5.0
_INIT_SECONDS = 20.0


def _require_server(url: str) -> None:
    """Fail quickly if the server cannot be reached, where wandb would retry for minutes."""
    try:
        urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), None, _REACH_SECONDS)
    except urllib.error.HTTPError:
        pass  # any HTTP answer shows that the server is there
    except OSError as error:
        reason = getattr(error, "reason", error)
        if not isinstance(reason, ssl.SSLError):  # wandb uses its bundled certificates
            raise ConnectionError(f"{url} cannot be reached ({reason})") from None


class Writer:
    """Logs to one wandb run, which a resume continues, and to a new one after a rollback."""

    def __init__(self, info: RunInfo) -> None:
        self._info = info
        if info.offline:
            os.environ["WANDB_MODE"] = "offline"
        settings = wandb.setup().settings
        if settings.mode not in ("offline", "dryrun", "disabled"):
            _require_server(settings.base_url)
        self._open(info)

    def _open(self, info: RunInfo) -> None:
        logger = info.config["logger"]
        self._run = wandb.init(
            id=info.run_id,
            resume=None if info.is_new else "allow",
            allow_val_change=True,  # a resumed run's layout may differ
            project=logger["project"],
            entity=logger["entity"],
            name=logger["name"] or Path(info.folder).name,
            group=logger["group"],
            tags=logger["tags"],
            config=info.config,
            dir=info.folder,
            settings={
                "console": "off",
                "init_timeout": _INIT_SECONDS,
                "program": sys.argv[0],
                "x_stats_pid": os.getppid(),  # system metrics are those of rank 0
            },
        )
        self._next_step = self._run.step

    def _start_over(self, run_id: str, step: int) -> None:
        """Leave the abandoned curve to the old run, and give the new one the rows before `step`."""
        self._run.tags = (*(self._run.tags or ()), "abandoned")
        self._run.finish()
        self._open(self._info._replace(run_id=run_id, is_new=True))
        with Path(self._info.folder, METRICS).open("rb") as lines:
            for row in map(json.loads, lines):
                if row["step"] >= step:
                    break
                self.write({key: value for key, value in row.items() if value is not None})

    def write(self, row: dict[str, Any]) -> None:
        if NEW_RUN_ID in row:
            self._start_over(row.pop(NEW_RUN_ID), row["step"])
        if row["step"] < self._next_step:  # logged before a crash: wandb would warn
            return
        if "expert_load" in row:
            image = Image.fromarray(heatmap(row["expert_load"]))
            row["expert_load"] = wandb.Image(image, caption=CAPTION)
        if ANSWERS in row:
            row[ANSWERS] = wandb.Table(["prompt", "answer"], [*map(list, row[ANSWERS].items())])
        self._run.log(row, step=row["step"])

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=1 if failed else 0)
