"""Streams the rows of plain text, JSON Lines and Parquet files, each with its number."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import IO, Any

from meshmoe.trainer.data.prepare.fields import IMAGE_FIELDS
from meshmoe.trainer.data.prepare.options import BadRow, Options, too_large
from meshmoe.trainer.data.prepare.slices import WHOLE_FILE, Slice
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import Location

# A row's 1-based line or row number, and its value. A bad row has a `BadRow` as its value, so that
# reading can continue after it.
Row = tuple[int, Any]

BLOCK_CHARACTERS = 1 << 18
_PARQUET_BATCH_ROWS, _PARQUET_BATCH_BYTES = 64, 1 << 23
_INSPECTED_LINES = 20


def lines(text: IO[str], options: Options) -> Iterator[Row]:
    """Yield each line with its line ending. One that is too long is never read in one go."""
    number = 0
    while line := text.readline(options.max_document_size + 1):
        number += 1
        if len(line) > options.max_document_size and line[-1] != "\n":
            yield number, too_large(options)
            if not options.skip_bad:  # the command stops here, so the rest need not be read
                return
            while (line := text.readline(BLOCK_CHARACTERS)) and line[-1] != "\n":
                pass
        else:
            yield number, line.lstrip("\ufeff")  # concatenated files have a mark each


def nonblank_lines(text: IO[str], options: Options) -> Iterator[Row]:
    """Yield each line that is not blank, without its line ending."""
    for number, line in lines(text, options):
        if isinstance(line, BadRow):
            yield number, line
        elif line.strip():
            yield number, line.removesuffix("\n")


def text_rows(text: IO[str], options: Options) -> Iterator[Row]:
    """Yield a text file's documents, as `--split` defines them."""
    if options.split == "line":
        yield from nonblank_lines(text, options)
    elif options.split == "paragraph":
        yield from _paragraphs(text, options)
    else:
        yield 1, _file_as_document(text, options)


def _file_as_document(text: IO[str], options: Options) -> str | BadRow:
    """Return the text without blank lines at either end, and with one final newline."""
    content = text.read(options.max_document_size + 1)
    if len(content) > options.max_document_size:
        hint = "A text file is one document, unless you add --split paragraph or --split line"
        return BadRow(f"{too_large(options)}. {hint}")
    stripped = content.rstrip()
    trailing_spaces = content[len(stripped) :].partition("\n")[0]
    return re.sub(r"\A\s*\n", "", stripped) + trailing_spaces + "\n"


def _paragraphs(text: IO[str], options: Options) -> Iterator[Row]:
    """Yield each run of non-blank lines. The rest of one that is too large is read and dropped."""
    paragraph, size, first_line = list[str](), 0, 0
    for number, line in lines(text, options):
        if isinstance(line, str) and not line.strip():
            if paragraph:
                yield first_line, "".join(paragraph).removesuffix("\n")
            paragraph, size = [], 0
        elif size <= options.max_document_size:
            if not size:
                first_line = number
            size += len(line) if isinstance(line, str) else options.max_document_size + 1
            paragraph.append(line)
            if size > options.max_document_size:
                paragraph = []
                yield first_line, too_large(options)
                if not options.skip_bad:
                    return
    if paragraph:
        yield first_line, "".join(paragraph).removesuffix("\n")


def is_json_lines(head: str) -> bool:
    """Return whether JSON that starts so has one value a line, unlike an array or indented JSON."""
    first, _, rest = head.partition("\n")
    later = rest.split("\n", _INSPECTED_LINES)[:-1]
    objects = sum(line.startswith('{"') and line.endswith("}") for line in later)
    continues_array = any(line.startswith((",", "]")) for line in later)
    if 2 * objects > max(2, len(later)) and not continues_array:
        return True  # even if the first line is broken
    if head.startswith("["):  # then each line must be an array, as a bare conversation is
        return first.rstrip().endswith("]") and rest.lstrip().startswith("[")
    is_indented = first.strip() == "{" or (rest[:1].isspace() and first.rstrip().endswith(","))
    return not is_indented


def parquet_rows(
    path: Location,
    raw: IO[bytes],
    columns: Sequence[str] | None,
    portion: Slice = WHOLE_FILE,
    *,
    all_strings: bool = False,
    image_columns: Sequence[str] = IMAGE_FIELDS,
) -> Iterator[Row]:
    """Yield each row of a slice of the file as a dict.

    If `columns` are given, only those are read, in any letter case. `all_strings` adds every column
    that holds strings, so that they can be checked for prose. Bytes are read as text, unless they
    are an image's.
    """
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        wanted = {name.strip().casefold() for name in columns or file.schema_arrow.names}
        names = [
            column.name
            for column in file.schema_arrow
            if column.name.strip().casefold() in wanted
            or (all_strings and "string" in str(column.type) and "binary" not in str(column.type))
        ]
        metadata, groups = file.metadata, portion.row_groups(file.metadata)
        if not groups:
            return
        batches = file.iter_batches(_batch_rows(metadata), groups, names, use_threads=False)
        rows_before = sum(metadata.row_group(group).num_rows for group in range(groups.start))
        needed = wanted if columns else ()
        rows = (row for batch in batches for row in _to_dicts(path, batch, needed))
        yield from arrow_rows(rows, image_columns, rows_before + 1)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a complete Parquet file: {error}") from None


def arrow_rows(
    rows: Iterable[dict[str, Any]], image_columns: Sequence[str], first_number: int = 1
) -> Iterator[Row]:
    """Number the rows of Arrow tables, and give them the values that they would have in JSON."""
    binary = {name.strip().casefold() for name in image_columns}
    if binary:  # these are the keys of an image inside a message
        binary |= {"image", "bytes"}
    for number, row in enumerate(rows, first_number):
        yield number, dict.fromkeys(row) | _as_in_json(row, binary)


def _batch_rows(metadata: Any) -> int:
    """Return how many rows to convert at a time, which is fewer if they hold images."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    row_bytes = max(
        (group.total_byte_size // max(1, group.num_rows) for group in groups), default=0
    )
    return min(_PARQUET_BATCH_ROWS, 1 + _PARQUET_BATCH_BYTES // max(1, row_bytes))


def _to_dicts(path: Location, batch: Any, needed: Collection[str]) -> Iterator[dict[str, Any]]:
    """Convert a record batch to dicts. An unneeded column that Python cannot hold becomes None."""
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            columns[name] = column.to_pylist()
        except (ValueError, OverflowError):  # such as a timestamp in nanoseconds
            if name.strip().casefold() in needed:
                raise UserError(
                    f"{path} has {column.type} in '{name}', which is not text."
                ) from None
            columns[name] = [None] * len(column)
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _as_in_json(value: Any, binary: Collection[str]) -> Any:
    """Drop null keys, as Parquet gives each object the keys of all others, and decode bytes.

    The values of the `binary` keys stay as they are.
    """
    if isinstance(value, dict):
        return {
            key: inner if key.strip().casefold() in binary else _as_in_json(inner, binary)
            for key, inner in value.items()
            if inner is not None
        }
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return [_as_in_json(inner, binary) for inner in value] if isinstance(value, list) else value
