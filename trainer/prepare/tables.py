"""CSV and TSV, as spreadsheets save them. Python's reader is used, as it knows each row's line."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from trainer.errors import UserError
from trainer.prepare.fields import is_wanted
from trainer.prepare.options import BadRow, Options, too_large
from trainer.prepare.readers import Row, lines

_LINES_LOOKED_AT = 200
_MOST_TITLE_ROWS = 20
_NO_DELIMITER = "\x1f"  # for a single column, in which a comma is text
_NAME = re.compile(r"|[^\W\d][^.!?\n]{0,40}")


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter


def table_rows(path: Path, text: IO[str], options: Options, *, tabs: bool) -> Iterator[Row]:
    csv.field_size_limit(options.max_document_size)
    every = lines(text, options)
    head = list(itertools.islice(every, _LINES_LOOKED_AT))
    if (header := _find_header(path, head, options, "\t,;|" if tabs else ",;\t|")) is None:
        return
    names, width = header.names, len(header.names)
    for line, cells in _records(
        itertools.chain(head, every), header.delimiter, options, header.spaced
    ):
        if line <= header.line:
            continue
        if isinstance(cells, BadRow):
            yield line, cells
        elif len(cells) > width and any(cells[width:]):
            hint = f"Text with a {header.delimiter!r} in it needs quotes"
            yield line, BadRow(f"has {len(cells)} cells, and the header has {width}. {hint}")
        elif len(cells) < len(_trimmed(names)):
            yield line, BadRow(f"has {len(cells)} of the header's {width} cells")
        elif [cell.strip() for cell in cells] != names or width == 1:  # a header may come again
            yield line, dict(zip(names, cells, strict=False))


def _records(
    numbered: Iterable[Row], delimiter: str, options: Options, spaced: bool = False
) -> Iterator[Row]:
    """Each row that is not empty, with its first line."""
    taken: list[Row] = []

    def feed() -> Iterator[str]:
        for number, line in numbered:
            taken.append((number, line))
            yield "\n" if isinstance(line, BadRow) else line

    quoting: Any = csv.QUOTE_NONE if options.plain_quotes else csv.QUOTE_MINIMAL
    reader = csv.reader(
        feed(), delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True
    )
    while True:
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            hint = "If quotes in this file are plain text, add --plain-quotes"
            broken = BadRow(f"has a quote that does not close its cell. {hint}")
            yield taken[0][0], too_large(options) if "field limit" in str(error) else broken
            continue
        if any(isinstance(line, BadRow) for _, line in taken):
            yield taken[0][0], too_large(options)
        elif any(cell.strip() for cell in cells):
            yield taken[0][0], cells


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(n for n, cell in enumerate(cells, 1) if cell.strip())]


def _find_header(path: Path, head: list[Row], options: Options, delimiters: str) -> _Header | None:
    """The row that names the text, or else the first row of names as wide as those below it."""
    found: list[tuple[tuple[bool, bool, int], _Header]] = []
    for delimiter in delimiters + _NO_DELIMITER:
        records = [row for row in _records(head, delimiter, options) if isinstance(row[1], list)]
        for index, (line, cells) in enumerate(records[:_MOST_TITLE_ROWS]):
            names, width = [cell.strip() for cell in cells], len(_trimmed(cells))
            below = [len(row) for _, row in records[index + 1 :]]
            fits = 2 * below.count(len(names)) >= len(below)
            wanted = any(is_wanted(name, options.field) for name in names)
            if (len(names) == 1) != (delimiter == _NO_DELIMITER):
                continue
            if wanted or (fits and _could_be_names(names) and (width > 1 or not index)):
                # A title may be the one word "Text", and a cell of the data too.
                rank = wanted and (fits or not index), width > 1 and fits, -line
                spaced = width > 1 and all(c[:1] == " " != c[-1:] for c in cells[1:width])
                found.append((rank, _Header(line, names, delimiter, spaced)))
    if not any(isinstance(line, BadRow) or line.strip() for _, line in head):
        return None
    if not found:
        raise UserError(
            f"{path} has no header. Add a first line that names its columns, or read each line as "
            "a document with --format text --split line."
        )
    header = max(found, key=lambda pair: pair[0])[1]
    if twice := [
        n for n in header.names if is_wanted(n, options.field) and header.names.count(n) > 1
    ]:
        raise UserError(f"{path} has two columns named '{twice[0]}'. Rename one.")
    return header


def _could_be_names(cells: list[str]) -> bool:
    return all(_NAME.fullmatch(cell) and cell.count(" ") < 3 for cell in cells)
