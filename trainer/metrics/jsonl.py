"""Writes, rewinds and reads `metrics.jsonl`, which has one JSON object for each logged step.

The reader also takes the file of a run that is still going or was killed: it counts the lines that
it cannot parse, and keeps the rest.
"""

import codecs
import contextlib
import errno
import io
import json
import math
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NotRequired

import numpy as np
import pydantic
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

from meshmoe.launch.watchdog import waiting_for_disk
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import replace_file
from meshmoe.trainer.metrics.folder import METRICS, UNDONE
from meshmoe.trainer.stores import Location, os_errors

PART_KEYS = "vision_seconds", "vision_imbalance", "decoder_seconds", "decoder_imbalance"
CURVE_KEYS = (
    "loss",
    "eval_loss",
    "grad_norm",
    "tokens_per_second",
    "eval_reward_accuracy",
    *PART_KEYS,
)
ANSWERS = "answers"  # a row's answers to `eval.prompts`, by prompt
_CHUNK_BYTES = 1 << 20


def finite_or_none(value: Any) -> Any:
    """Replace NaN and infinity, which JSON cannot hold, by None."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


class JsonLines:
    """Appends rows to a file, a line at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("a", encoding="utf-8", buffering=1)

    @waiting_for_disk
    def write(self, row: Mapping[str, Any]) -> None:
        """Append a row. A value that is not finite is written as null."""
        valid = {key: finite_or_none(value) for key, value in row.items()}
        self._file.write(json.dumps(valid) + "\n")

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


def rewind_metrics(folder: Path, step: int) -> None:
    """Move the rows after `step`, and any truncated line, to `metrics.undone.jsonl`.

    A run that resumes from `step` will log those steps again.
    """

    def stays(line: bytes) -> bool:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            # A run that starts anew evaluates its step 0 again.
            return line.endswith(b"\n") and step > 0 and json.loads(line)["step"] <= step
        return False

    path = folder / METRICS
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    undone = [line.rstrip(b"\n") + b"\n" for line in lines if not stays(line)]
    if undone:
        with (folder / UNDONE).open("ab") as file:
            file.writelines(undone)
        replace_file(path, b"".join(line for line in lines if stays(line)))


@dataclass(frozen=True)
class Curves:
    """A run's main metrics over time."""

    steps: np.ndarray
    values: dict[str, np.ndarray]  # for each of CURVE_KEYS; NaN where a step has no finite value
    load_row: dict | None  # the last row that has `expert_load`, with all of its keys
    unread_lines: int
    answer_rows: list[dict] = field(default_factory=list)  # the first and the last with answers

    def steps_without_loss(self) -> np.ndarray:
        """Return the steps whose loss was not finite. Step 0 only evaluates, and has none."""
        return self.steps[np.isnan(self.values["loss"]) & (self.steps > 0)]

    def last(self, key: str) -> float | None:
        """Return the last finite value of a metric."""
        finite = self.values[key][np.isfinite(self.values[key])]
        return float(finite[-1]) if len(finite) else None

    def median(self, key: str) -> float | None:
        """Return the median of a timed metric, without the first step, which is slower."""
        values = self.values[key][self.steps > 0]
        if len(values) > 1:
            values = values[1:]
        return float(np.nanmedian(values)) if np.isfinite(values).any() else None


_Metric = Annotated[float | None, pydantic.Field(default=math.nan)]


class _Row(TypedDict):
    """The keys that are converted to Python objects. Most of a line is per-layer metrics."""

    step: int
    loss: _Metric
    eval_loss: _Metric
    grad_norm: _Metric
    tokens_per_second: _Metric
    eval_reward_accuracy: _Metric
    vision_seconds: _Metric
    vision_imbalance: _Metric
    decoder_seconds: _Metric
    decoder_imbalance: _Metric
    answers: NotRequired[Any]


# A sweep has millions of lines, so this skips the adapter's Python wrapper.
_parse_row = pydantic.TypeAdapter(_Row).validator.validate_json
_columns = operator.itemgetter("step", *CURVE_KEYS)


def read_curves(folder: Location) -> Curves:
    """Read a run's `metrics.jsonl`. A missing file gives empty curves."""
    chunks = [np.empty((0, 1 + len(CURVE_KEYS)))]
    load_line, unread, answer_lines = None, 0, []
    try:
        with os_errors(folder), _buffered(folder / METRICS) as file:
            while lines := file.readlines(_CHUNK_BYTES):
                table, readable, answered, failures = _parse_chunk(lines)
                chunks.append(table)
                unread += failures
                with_load = (line for line in reversed(readable) if b'"expert_load"' in line)
                load_line = next(with_load, load_line)
                answer_lines += answered
                del answer_lines[1:-1]
    except FileNotFoundError:
        pass
    except OSError as error:
        raise UserError(f"{folder / METRICS} cannot be read: {error.strerror}.") from None
    table = np.concatenate(chunks)
    table[np.isinf(table)] = np.nan  # another tool may have written Infinity
    steps, *values = table.T
    load_row = json.loads(load_line) if load_line else None
    answer_rows = [json.loads(line) for line in answer_lines]
    return Curves(steps, dict(zip(CURVE_KEYS, values, strict=True)), load_row, unread, answer_rows)


def _buffered(path: Location) -> BinaryIO:
    """Open a file for reading lines. fsspec's own `readlines` takes no size."""
    return io.BufferedReader(path.open("rb"), _CHUNK_BYTES)  # type: ignore[type-var]


def _parse_chunk(lines: list[bytes]) -> tuple[np.ndarray, list[bytes], list[bytes], int]:
    """Return a table of values, the readable lines, those with answers, and the unread count."""
    rows, readable, answered, failures = [], [], [], 0
    for line in lines:
        try:
            row = _parse_row(line.removeprefix(codecs.BOM_UTF8))
        except pydantic.ValidationError:
            if line.strip():
                failures += 1
            continue
        rows.append(_columns(row))
        readable.append(line)
        if ANSWERS in row and isinstance(row[ANSWERS], dict):
            answered.append(line)
    table = np.array(rows, dtype=float).reshape(-1, 1 + len(CURVE_KEYS))
    return table, readable, answered, failures
