"""Writes `metrics.jsonl`."""

import contextlib
import errno
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshmoe.launch.watchdog import waiting_for_disk


def finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


class JsonLines:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("a", encoding="utf-8", buffering=1)

    @waiting_for_disk
    def write(self, row: Mapping[str, Any]) -> None:
        """JSON has no NaN, so what is not finite is written as null."""
        self._file.write(json.dumps({key: finite(value) for key, value in row.items()}) + "\n")

    @waiting_for_disk
    def flush_to_disk(self) -> None:
        os.fsync(self._file.fileno())

    @waiting_for_disk
    def is_gone(self) -> bool:
        """Return whether the file has been deleted, moved or replaced."""
        try:
            return not os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ESTALE)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # the write that failed has raised already
            self._file.close()
