"""Notices that a resumed run has left the curve that wandb already has.

wandb drops a step that it has seen. That is right after a crash, when the same steps are run again.
After a rollback it would keep the abandoned curve and lose the new one.
"""

import contextlib
import json
import math
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshmoe.trainer.metrics.folder import IDENTITY, UNDONE, replace_file
from meshmoe.trainer.metrics.rows import finite

_LOSS_TOLERANCE = 0.01  # relative: a GPU or another layout repeats a step only up to rounding


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.exists() else []


class RollbackWatch:
    def __init__(self, folder: Path, step: int) -> None:
        """For a run that goes on after `step`, once its later rows have been moved aside."""
        self._folder, self._seen = folder, dict[int, tuple[float | None, float]]()
        undone = _lines(folder / UNDONE)
        self._undone_rows = len(undone)
        of_earlier_ids = json.loads((folder / IDENTITY).read_bytes()).get("undone_rows", 0)
        for line in undone[of_earlier_ids:]:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a crash cut it short
                if (row := json.loads(line))["step"] > step:
                    self._seen.setdefault(row["step"], (row["loss"], row["lr"]))

    def departs(self, row: Mapping[str, Any]) -> bool:
        """Whether wandb has other values for this row's step."""
        if row["step"] not in self._seen:
            return False
        (loss, lr), new_loss = self._seen[row["step"]], finite(row["loss"])
        if loss is None or new_loss is None:
            return loss != new_loss
        return lr != row["lr"] or not math.isclose(loss, new_loss, rel_tol=_LOSS_TOLERANCE)

    def new_identity(self) -> str:
        """Give the run a new wandb id, on disk."""
        identity = {"wandb_id": (run_id := secrets.token_hex(6)), "undone_rows": self._undone_rows}
        replace_file(self._folder / IDENTITY, json.dumps(identity).encode() + b"\n")
        self._seen.clear()
        return run_id
