"""Streams the rows of text, JSON and Parquet files, each with the number of its line or row."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from meshmoe.trainer.data.prepare.options import BadRow, Options, too_large
from meshmoe.trainer.errors import UserError

Row = tuple[int, Any]  # the value may be a BadRow

_BLOCK = 1 << 18
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_PARQUET_ROWS, _LINES_LOOKED_AT = 64, 20


def lines(text: IO[str], options: Options) -> Iterator[Row]:
    """With their ends. One that is too long is never held whole."""
    number = 0
    while line := text.readline(options.max_document_size + 1):
        number += 1
        if len(line) > options.max_document_size and line[-1] != "\n":
            yield number, too_large(options)
            if not options.skip_bad:  # the command ends there, and need not wait for the rest
                return
            while (line := text.readline(_BLOCK)) and line[-1] != "\n":
                pass
        else:
            yield number, line.lstrip("\ufeff")  # as where files have been joined


def filled_lines(text: IO[str], options: Options) -> Iterator[Row]:
    for number, line in lines(text, options):
        if isinstance(line, BadRow):
            yield number, line
        elif line.strip():
            yield number, line.removesuffix("\n")


def text_rows(text: IO[str], options: Options) -> Iterator[Row]:
    if options.split == "line":
        yield from filled_lines(text, options)
    elif options.split == "paragraph":
        yield from _paragraphs(text, options)
    elif len(whole := text.read(options.max_document_size + 1)) > options.max_document_size:
        hint = "A text file is one document, unless you add --split paragraph or --split line"
        yield 1, BadRow(f"{too_large(options)}. {hint}")
    else:
        words = whole.rstrip()
        last_spaces = whole[len(words) :].partition("\n")[0]
        yield 1, re.sub(r"\A\s*\n", "", words) + last_spaces + "\n"


def _paragraphs(text: IO[str], options: Options) -> Iterator[Row]:
    held, size, first = list[str](), 0, 0
    for number, line in lines(text, options):
        if isinstance(line, str) and not line.strip():
            if held:
                yield first, "".join(held).removesuffix("\n")
            held, size = [], 0
        elif size <= options.max_document_size:
            first = first if size else number
            size += len(line) if isinstance(line, str) else options.max_document_size + 1
            held.append(line)
            if size > options.max_document_size:
                held = []
                yield first, too_large(options)
                if not options.skip_bad:
                    return
    if held:
        yield first, "".join(held).removesuffix("\n")


def is_one_value_a_line(text: IO[str]) -> bool:
    """As against an array, or objects that are spread over lines."""
    head = text.read(_BLOCK).lstrip()
    first, _, rest = head.partition("\n")
    later = rest.split("\n", _LINES_LOOKED_AT)[:-1]
    whole = sum(line[:2] == '{"' and line[-1] == "}" for line in later)
    if 2 * whole > max(2, len(later)) and not any(line[:1] in (",", "]") for line in later):
        return True  # whatever the first line is
    if head.startswith("["):
        return first.rstrip().endswith("]") and rest.lstrip().startswith("[")
    return first.strip() != "{" and not (rest[:1].isspace() and first.rstrip().endswith(","))


def json_values(path: Path, text: IO[str], options: Options) -> Iterator[Row]:
    """The text of each element of an array, or of each value where they just follow each other."""
    decoder = json.JSONDecoder(strict=False, parse_int=str)
    held, at, line, ended, in_array, closed = "", 0, 1, False, None, False
    while True:
        gap = _BETWEEN_VALUES.match(held, at)
        assert gap is not None
        line, at = line + gap[0].count("\n"), gap.end()
        if at < len(held) and (in_array is None or closed):
            in_array, closed = held[at] == "[", False
            at += in_array
            continue
        if in_array and held[at : at + 1] == "]":
            at, closed = at + 1, True
            continue
        try:
            end = decoder.raw_decode(held, at)[1]
            if end < len(held) or ended:  # else a number may go on
                large = end - at > options.max_document_size
                yield line, too_large(options) if large else held[at:end]
                line, at = line + held.count("\n", at, end), end
                continue
        except RecursionError:
            raise UserError(f"{path}, line {line} is nested too deeply.") from None
        except json.JSONDecodeError as error:
            if ended and at == len(held) and (closed or not in_array):
                return
            unfinished = error.msg.startswith("Unterminated") or len(held) - error.pos < 16
            if ended or not unfinished:
                why = "it ends early" if unfinished else error.msg.removesuffix(" at")
                line += held.count("\n", at, error.pos)
                raise UserError(
                    f"{path}, line {line} is not valid JSON: {why}. Mend it: only in JSON Lines "
                    "can the rows after a broken one be found."
                ) from None
        if len(held) - at > options.max_document_size:
            raise UserError(f"{path}, line {line} {too_large(options)}.")
        more = text.read(max(_BLOCK, len(held) - at))
        held, at, ended = held[at:] + more, 0, not more


def parquet_rows(
    path: Path, raw: IO[bytes], columns: Sequence[str] | None, *, with_texts: bool = False
) -> Iterator[Row]:
    """With `columns`, only those, in any letter case. `with_texts` adds all that hold strings."""
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        wanted = {name.strip().casefold() for name in columns or file.schema_arrow.names}
        names = [
            column.name
            for column in file.schema_arrow
            if column.name.strip().casefold() in wanted
            or (with_texts and "string" in str(column.type) and "binary" not in str(column.type))
        ]
        batches = file.iter_batches(_PARQUET_ROWS, columns=names, use_threads=False)
        rows = (row for one in batches for row in _plain_rows(path, one, wanted if columns else ()))
        for number, row in enumerate(rows, 1):
            yield number, {name: _as_in_json(value) for name, value in row.items()}
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None


def _plain_rows(path: Path, batch: Any, needed: Collection[str]) -> Iterator[dict[str, Any]]:
    """Python has no value for some, such as a time in nanoseconds."""
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            columns[name] = column.to_pylist()
        except (ValueError, OverflowError):
            if name.strip().casefold() in needed:
                raise UserError(
                    f"{path} has {column.type} in '{name}', which is no text."
                ) from None
            columns[name] = [None] * len(column)
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _as_in_json(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _as_in_json(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return list(map(_as_in_json, value)) if isinstance(value, list) else value
