"""Reads `metrics.jsonl`, also that of a run which is still going or was cut off."""

import contextlib
import json
import operator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.folder import METRICS

KEYS = "loss", "eval_loss", "grad_norm", "tokens_per_second"
_PIECE_BYTES = 1 << 22


class _Row(msgspec.Struct, gc=False):
    """Only these are decoded: most of a row's bytes are figures for each layer."""

    step: int
    loss: float | None = None
    eval_loss: float | None = None
    grad_norm: float | None = None
    tokens_per_second: float | None = None
    expert_load: msgspec.Raw = msgspec.Raw()


_DECODER = msgspec.json.Decoder(_Row, strict=False)


@dataclass(frozen=True)
class Curves:
    steps: np.ndarray
    values: dict[str, np.ndarray]  # by key, beside `steps`; NaN where there is no finite value
    load_row: dict | None  # the last row that has `expert_load`, whole
    unread_lines: int

    def last(self, key: str) -> float | None:
        finite = self.values[key][np.isfinite(self.values[key])]
        return float(finite[-1]) if len(finite) else None

    def usual_speed(self) -> float | None:
        """The median, without the first step, which is slower."""
        speeds = self.values["tokens_per_second"][int(len(self.steps) > 1) :]
        return float(np.nanmedian(speeds)) if np.isfinite(speeds).any() else None


def _decode(line: bytes) -> _Row | None:
    with contextlib.suppress(ValueError):
        return _DECODER.decode(line)
    # Not strict JSON: after a byte-order mark, or with the NaN that another tool has written.
    with contextlib.suppress(ValueError):
        return _DECODER.decode(json.dumps(json.loads(line, parse_constant=lambda name: None)))
    return None


def read_curves(folder: Path) -> Curves:
    columns = operator.attrgetter("step", *KEYS)
    pieces, load_line, unread = [np.empty((0, 1 + len(KEYS)))], None, 0
    try:
        with (folder / METRICS).open("rb") as file:
            while lines := file.readlines(_PIECE_BYTES):
                rows: list[_Row | None]
                try:
                    rows = list(map(_DECODER.decode, lines))
                except ValueError:
                    lines = [line for line in lines if line.strip()]
                    rows = list(map(_decode, lines))
                    unread += rows.count(None)
                last_first = zip(reversed(lines), reversed(rows), strict=True)
                load_line = next((text for text, r in last_first if r and r.expert_load), load_line)
                table = np.array(list(map(columns, filter(None, rows))), dtype=float)
                pieces.append(table.reshape(-1, 1 + len(KEYS)))
    except FileNotFoundError:
        pass
    except OSError as error:
        raise UserError(f"{folder / METRICS} cannot be read: {error.strerror}.") from None
    steps, *values = np.concatenate(pieces).T
    load_row = json.loads(load_line) if load_line else None
    return Curves(steps, dict(zip(KEYS, values, strict=True)), load_row, unread)
