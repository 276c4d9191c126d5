"""One Weights & Biases run."""

import os
import ssl
import sys
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import wandb
from PIL import Image

from trainer.metrics.loggers.protocol import Start
from trainer.metrics.picture import CAPTION, picture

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
        logger, sys.argv = start.config["logger"], start.argv
        if start.offline:
            os.environ["WANDB_MODE"] = "offline"
        if (settings := wandb.setup().settings).mode not in ("offline", "dryrun", "disabled"):
            _require_server(settings.base_url)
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

    def write(self, row: dict[str, Any]) -> None:
        if row["step"] < self._next_step:  # it has this one from before a crash, and would warn
            return
        if "expert_load" in row:
            image = Image.fromarray(picture(row["expert_load"]))
            row["expert_load"] = wandb.Image(image, caption=CAPTION)
        self._run.log(row, step=row["step"])

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
