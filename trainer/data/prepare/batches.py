"""Cuts a file into batches of rows, in the same places whoever then works on them."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from meshmoe.trainer.data.prepare import readers
from meshmoe.trainer.data.prepare.fields import Fields, choose_fields, parse_json
from meshmoe.trainer.data.prepare.inputs import as_text, reading, settle_format
from meshmoe.trainer.data.prepare.options import BadRow, Options
from meshmoe.trainer.data.prepare.readers import Row
from meshmoe.trainer.data.prepare.tables import table_rows

_BATCH_SIZE = 1 << 18  # in characters, roughly
_ROW_SIZE = 64  # what a row costs besides them
_SAMPLE_ROWS, _MOST_ROWS_SAMPLED = 32, 1000


@dataclass(frozen=True)
class Batch:
    path: Path
    unit: str  # what the rows' numbers count
    rows: list[Row]
    is_json: bool  # still to be parsed, which is left to the workers
    fields: Fields
    bytes_read: int  # of the file, so far


def read_batches(path: Path, options: Options) -> Iterator[Batch]:
    with reading(path), path.open("rb") as raw:
        form = options.format or settle_format(path, raw)
        rows, is_json = _rows(path, raw, form, options), form in ("json", "jsonl")
        first, sample = _first_rows(rows, is_json)
        fields = Fields((), chat=False)
        if form != "text":
            fields = choose_fields(path, sample, options.field)
        if form == "parquet":  # again, without the columns that are not needed
            rows = readers.parquet_rows(path, raw, fields.read, with_texts=fields.guessed)
        else:
            rows = itertools.chain(first, rows)
        size, unit = min(_BATCH_SIZE, options.shard_tokens), "row" if form == "parquet" else "line"
        while taken := _take(rows, size):
            yield Batch(path, unit, taken, is_json, fields, raw.tell())


def _rows(path: Path, raw: IO[bytes], form: str, options: Options) -> Iterator[Row]:
    if form == "parquet":
        return readers.parquet_rows(path, raw, None)
    if form == "text":
        return readers.text_rows(as_text(path, raw), options)
    if form in ("csv", "tsv"):
        return table_rows(path, as_text(path, raw), options, tabs=form == "tsv")
    if readers.is_one_value_a_line(as_text(path, raw)):
        return readers.filled_lines(as_text(path, raw), options)
    return readers.json_values(path, as_text(path, raw), options)


def _first_rows(rows: Iterator[Row], is_json: bool) -> tuple[list[Row], list[Any]]:
    """Also the values of those that are not broken."""
    first, sample = [], []
    for number, value in itertools.islice(rows, _MOST_ROWS_SAMPLED):
        first.append((number, value))
        with contextlib.suppress(BadRow):
            if not isinstance(value, BadRow):
                sample.append(parse_json(value, chat=False) if is_json else value)
        if len(sample) == _SAMPLE_ROWS or size_of(sample) > _BATCH_SIZE:
            break
    return first, sample


def _take(rows: Iterator[Row], size: int) -> list[Row]:
    taken = []
    for row in rows:
        taken.append(row)
        if (size := size - _ROW_SIZE - size_of(row[1])) <= 0:
            break
    return taken


def size_of(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0
