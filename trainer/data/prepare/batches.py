"""Reads a file as batches of rows, which are the unit of work and of resuming.

The boundaries between batches depend only on the file and the options. So the corpus is the same
for any number of workers, and a resumed command can skip a given number of batches.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from meshmoe.trainer.data.prepare import readers
from meshmoe.trainer.data.prepare.fields import (
    Fields,
    choose_fields,
    parse_json,
    text_size,
)
from meshmoe.trainer.data.prepare.image_fields import may_have_image, with_image_fields
from meshmoe.trainer.data.prepare.inputs import detect_format, open_text, reading
from meshmoe.trainer.data.prepare.json_stream import json_rows
from meshmoe.trainer.data.prepare.options import BadRow, Format, Options
from meshmoe.trainer.data.prepare.readers import Row
from meshmoe.trainer.data.prepare.tables import table_rows

_BATCH_CHARACTERS = 1 << 18
_ROW_OVERHEAD = 64  # in characters, so that a batch of empty rows ends too
_IMAGE_OVERHEAD = 1 << 13  # in characters, as an image is far more work than its path
# The fields are chosen from this many good rows, which are sought among the first rows only.
_SAMPLE_ROWS, _MAX_SEARCHED_ROWS = 32, 1000


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one file."""

    path: Path
    unit: str  # what the rows' numbers count: "line" or "row"
    rows: list[Row]
    is_json: bool  # the rows are JSON text, which the workers parse
    fields: Fields
    bytes_read: int  # of the file so far, for the progress bar


def read_batches(path: Path, options: Options) -> Iterator[Batch]:
    """Yield a file's rows in batches, with the fields that its first rows point to."""
    with reading(path), path.open("rb") as raw:
        file_format = options.format or detect_format(path, raw)
        is_json = file_format in ("json", "jsonl")
        rows = _open_rows(path, raw, file_format, options)
        consumed, sample = _sample_rows(rows, is_json)
        if file_format == "text":
            fields = Fields((), chat=False)
        else:
            fields = choose_fields(path, sample, options.field)
            fields = with_image_fields(path, sample, fields, options.image_field)
        if file_format == "parquet":  # start again, without the columns that are not needed
            rows = readers.parquet_rows(
                path,
                raw,
                fields.columns,
                all_strings=fields.guessed,
                image_columns=fields.image_names,
            )
        else:
            rows = itertools.chain(consumed, rows)
        unit = "row" if file_format == "parquet" else "line"
        batch_size = min(_BATCH_CHARACTERS, options.shard_tokens)
        while taken := _take(rows, batch_size, fields):
            yield Batch(path, unit, taken, is_json, fields, raw.tell())


def _open_rows(path: Path, raw: IO[bytes], file_format: Format, options: Options) -> Iterator[Row]:
    if file_format == "parquet":
        return readers.parquet_rows(path, raw, None)
    text = open_text(path, raw)
    if file_format == "text":
        return readers.text_rows(text, options)
    if file_format in ("csv", "tsv"):
        return table_rows(path, text, options, tabs=file_format == "tsv")
    # Both suffixes are used for both layouts, so the content decides.
    head = text.read(readers.BLOCK_CHARACTERS).lstrip()
    text = open_text(path, raw)
    if readers.is_json_lines(head):
        return readers.nonblank_lines(text, options)
    return json_rows(path, text, options)


def _sample_rows(rows: Iterator[Row], is_json: bool) -> tuple[list[Row], list[Any]]:
    """Consume the first rows. Return them, and the parsed values of those that are not broken."""
    consumed, sample = [], []
    for number, value in itertools.islice(rows, _MAX_SEARCHED_ROWS):
        consumed.append((number, value))
        if not isinstance(value, BadRow):
            with contextlib.suppress(BadRow):
                sample.append(parse_json(value, chat=False) if is_json else value)
        if len(sample) == _SAMPLE_ROWS or text_size(sample) > _BATCH_CHARACTERS:
            break
    return consumed, sample


def _take(rows: Iterator[Row], characters: int, fields: Fields) -> list[Row]:
    """Take rows until they amount to `characters`."""
    taken = []
    for number, value in rows:
        taken.append((number, value))
        characters -= _ROW_OVERHEAD + text_size(value)
        if fields.chat and may_have_image(value, fields):
            characters -= _IMAGE_OVERHEAD
        if characters <= 0:
            break
    return taken
