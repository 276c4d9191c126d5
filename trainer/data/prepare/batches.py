"""Reads a file as batches of rows, which are the unit of work and of resuming.

The boundaries between batches depend only on the file, its slices and the options. So the corpus is
the same for any number of workers, and a resumed command can skip a given number of batches.
"""

import contextlib
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from meshmoe.trainer.data.prepare import readers
from meshmoe.trainer.data.prepare.fields import (
    IMAGE_FIELDS,
    Fields,
    choose_fields,
    parse_json,
    text_size,
)
from meshmoe.trainer.data.prepare.image_fields import may_have_image, with_image_fields
from meshmoe.trainer.data.prepare.inputs import (
    Stream,
    detect_codec,
    detect_format,
    open_binary,
    open_text,
    reading,
)
from meshmoe.trainer.data.prepare.json_stream import json_rows
from meshmoe.trainer.data.prepare.options import BadRow, Format, Options
from meshmoe.trainer.data.prepare.readers import Row
from meshmoe.trainer.data.prepare.slices import WHOLE_FILE, Slice, SliceOfLines
from meshmoe.trainer.data.prepare.tables import table_rows
from meshmoe.trainer.stores import Location

_BATCH_CHARACTERS = 1 << 18
_ROW_OVERHEAD = 64  # in characters, so that a batch of empty rows ends too
_IMAGE_OVERHEAD = 1 << 13  # in characters, as an image is far more work than its path
# The fields are chosen from this many good rows, which are sought among the first rows only.
_SAMPLE_ROWS, _MAX_SEARCHED_ROWS = 32, 1000


# How many lines come before a slice, by its file and number. Reading a slice adds the next one's.
LineCounts = dict[tuple[Location, int], int]


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one file."""

    path: Location
    unit: str  # what the rows' numbers count: "line" or "row"
    rows: list[Row]
    is_json: bool  # the rows are JSON text, which the workers parse
    fields: Fields
    bytes_read: int  # of the slice so far, for the progress bar
    counted_from: str = ""  # where the numbers start, if not at the start of the file

    def locate(self, number: int) -> str:
        """Name a row in a message."""
        return f"{self.unit} {number}{self.counted_from}"


def read_batches(
    path: Location,
    options: Options,
    portion: Slice = WHOLE_FILE,
    line_counts: LineCounts | None = None,
) -> Iterator[Batch]:
    """Yield the rows of a slice in batches, with the fields that the file's first rows point to.

    If the content shows that the file cannot be sliced, its first slice has all its rows.
    """
    with reading(path), open_binary(path, portion) as raw:
        file_format = options.format or detect_format(path, raw)
        is_json = file_format in ("json", "jsonl")
        rows, can_slice = _open_rows(path, raw, file_format, options)
        if portion.number and not can_slice:
            return
        consumed, sample = _sample_rows(rows, is_json)
        fields = Fields((), chat=False) if file_format == "text" else _fields(path, sample, options)
        unit, counted_from = "line", ""
        if file_format == "parquet":  # start again, without the columns that are not needed
            unit = "row"
            rows = readers.parquet_rows(
                path,
                raw,
                fields.columns,
                portion,
                all_strings=fields.guessed,
                image_columns=fields.image_names,
            )
        elif portion.total > 1 and can_slice:
            counts = {} if line_counts is None else line_counts
            rows, counted_from = _slice_lines(path, raw, options, portion, counts)
        else:
            rows = itertools.chain(consumed, rows)
        while taken := _take(rows, options, fields):
            bytes_read = min(max(0, raw.tell() - portion.start), portion.size)
            yield Batch(path, unit, taken, is_json, fields, bytes_read, counted_from)


def stream_batches(
    path: Location, options: Options, portion: Slice, stream: Stream
) -> Iterator[Batch]:
    """Yield the rows of a slice of a stream in batches, with the fields of its own first rows."""
    image_columns = [*IMAGE_FIELDS, *filter(None, [options.image_field])]
    rows = readers.arrow_rows(stream.rows(portion), image_columns)
    consumed, sample = _sample_rows(rows, is_json=False)
    fields, rows = _fields(path, sample, options), itertools.chain(consumed, rows)
    counted_from = f" of slice {portion.number + 1} of {portion.total}" if portion.number else ""
    while taken := _take(rows, options, fields):
        yield Batch(path, "row", taken, False, fields, 0, counted_from)


def _fields(path: Location, sample: list[Any], options: Options) -> Fields:
    fields = choose_fields(path, sample, options.field)
    return with_image_fields(path, sample, fields, options.image_field)


def _open_rows(
    path: Location, raw: IO[bytes], file_format: Format, options: Options
) -> tuple[Iterator[Row], bool]:
    """Return a file's rows, and whether those of a slice can be found without the earlier ones."""
    if file_format == "parquet":
        return readers.parquet_rows(path, raw, None), True
    is_compressed = detect_codec(raw) is not None
    text = open_text(path, raw)
    can_find_lines = not is_compressed and text.encoding.startswith("utf-8")
    if file_format == "text":
        return readers.text_rows(text, options), can_find_lines and options.split == "line"
    if file_format in ("csv", "tsv"):
        return table_rows(path, text, options, tabs=file_format == "tsv"), False
    # Both suffixes are used for both layouts, so the content decides.
    head = text.read(readers.BLOCK_CHARACTERS).lstrip()
    text = open_text(path, raw)
    if readers.is_json_lines(head):
        return readers.nonblank_lines(text, options), can_find_lines
    return json_rows(path, text, options), False


def _slice_lines(
    path: Location, raw: IO[bytes], options: Options, portion: Slice, line_counts: LineCounts
) -> tuple[Iterator[Row], str]:
    """Return the lines of a slice, and where their numbers start if the earlier are uncounted."""
    view = SliceOfLines(raw, portion)
    lines_before = line_counts.get((path, portion.number)) if portion.number else 0

    def numbered() -> Iterator[Row]:
        text = io.TextIOWrapper(io.BufferedReader(view, 1 << 16), "utf-8", "surrogateescape")
        for number, line in readers.nonblank_lines(text, options):
            yield number + (lines_before or 0), line
        if lines_before is not None:
            line_counts[path, portion.number + 1] = lines_before + view.lines_read

    return numbered(), f" after the first {view.start} bytes" if lines_before is None else ""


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


def _take(rows: Iterator[Row], options: Options, fields: Fields) -> list[Row]:
    """Take rows until they amount to a batch."""
    taken, characters = [], min(_BATCH_CHARACTERS, options.shard_tokens)
    for number, value in rows:
        taken.append((number, value))
        characters -= _ROW_OVERHEAD + text_size(value)
        if fields.chat and may_have_image(value, fields):
            characters -= _IMAGE_OVERHEAD
        if characters <= 0:
            break
    return taken
