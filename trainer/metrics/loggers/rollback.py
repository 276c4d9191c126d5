"""Detects that a resumed run has diverged from the curve that wandb already has.

wandb drops a step that it has seen. That is right after a crash, when the same steps are run again.
After a rollback it would keep the abandoned curve and lose the new one, so the run then takes a new
wandb id. The rows in `metrics.undone.jsonl` stand for what wandb has seen.
"""

import contextlib
import json
import math
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshmoe.trainer.files import replace_file
from meshmoe.trainer.metrics.folder import IDENTITY, UNDONE
from meshmoe.trainer.metrics.jsonl import finite_or_none

_LOSS_TOLERANCE = 0.01  # relative: a GPU or another layout repeats a step only up to rounding


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.exists() else []


class RollbackWatch:
    """Compares each new row with the one that an earlier attempt logged for the same step."""

    def __init__(self, folder: Path, step: int) -> None:
        """Watch a run that resumes after `step`. Its metrics must already have been rewound."""
        self._folder = folder
        self._seen: dict[int, tuple[float | None, float]] = {}  # (loss, lr) by step
        undone = _lines(folder / UNDONE)
        self._undone_rows = len(undone)
        # The first rows may have gone to wandb runs that are already abandoned.
        of_earlier_ids = json.loads((folder / IDENTITY).read_bytes()).get("undone_rows", 0)
        for line in undone[of_earlier_ids:]:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # truncated by a crash
                row = json.loads(line)
                if row["step"] > step:
                    self._seen.setdefault(row["step"], (row["loss"], row["lr"]))

    def departs(self, row: Mapping[str, Any]) -> bool:
        """Return whether wandb has other values for this row's step."""
        if row["step"] not in self._seen:
            return False
        loss, lr = self._seen[row["step"]]
        new_loss = finite_or_none(row["loss"])
        if loss is None or new_loss is None:
            return loss != new_loss
        return lr != row["lr"] or not math.isclose(loss, new_loss, rel_tol=_LOSS_TOLERANCE)

    def new_wandb_id(self) -> str:
        """Record a new wandb id in the run's folder, and return it."""
        run_id = secrets.token_hex(6)
        identity = {"wandb_id": run_id, "undone_rows": self._undone_rows}
        replace_file(self._folder / IDENTITY, json.dumps(identity).encode() + b"\n")
        self._seen.clear()
        return run_id
