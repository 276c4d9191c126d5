"""Reads CSV and TSV files as spreadsheets save them: with any delimiter, and under a title.

The first lines are parsed with each candidate delimiter, to find the row that best looks like a
header. A data row mistaken for the header would be lost in silence, so a doubtful one is refused.
The parser is Python's `csv`, because it lets us track each row's line and continue after an error.
"""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from meshmoe.trainer.data.prepare.fields import is_wanted
from meshmoe.trainer.data.prepare.options import BadRow, Options, too_large
from meshmoe.trainer.data.prepare.readers import Row, lines
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import Location

_INSPECTED_LINES = 200
_MAX_TITLE_ROWS = 20
_NO_DELIMITER = "\x1f"  # stands for a single column, in which a comma is text
_NAME = re.compile(r"|[^\W\d][^.!?\n]{0,40}")
_MISSING = re.compile(r"|n/?a|nan|nil|null|none|unknown|missing|tbd", re.IGNORECASE)
_COMMON_NAME = re.compile(
    r"(\w+_)?(id|index|label|class|category|sentiment|rating|score|date|url|source|author|name|title"
    r"|text|review|comment|sentence|paragraph|article|abstract|summary|description|message|tweet"
    r"|story|question|answer|input|context|chosen|rejected)s?\d?",
    re.IGNORECASE,
)


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter
    below: list[list[str]]  # the first rows below it that have as many cells


def table_rows(path: Location, text: IO[str], options: Options, *, tabs: bool) -> Iterator[Row]:
    """Yield each row below the header as a dict. `tabs` makes a tab the preferred delimiter."""
    csv.field_size_limit(options.max_document_size)
    numbered_lines = lines(text, options)
    head = list(itertools.islice(numbered_lines, _INSPECTED_LINES))
    header = _find_header(path, head, options, "\t,;|" if tabs else ",;\t|")
    if header is None:
        return
    names, width = header.names, len(header.names)
    records = _records(
        itertools.chain(head, numbered_lines), header.delimiter, options, header.spaced
    )
    for line, cells in records:
        if line <= header.line:
            continue
        if isinstance(cells, BadRow):
            yield line, cells
        elif len(cells) > width and any(cells[width:]):
            hint = f"Text with a {header.delimiter!r} in it needs quotes"
            yield line, BadRow(f"has {len(cells)} cells, and the header has {width}. {hint}")
        elif len(cells) < len(_trimmed(names)):
            yield line, BadRow(f"has {len(cells)} of the header's {width} cells")
        elif [cell.strip() for cell in cells] != names or width == 1:  # skip a repeated header
            yield line, dict(zip(names, cells, strict=False))


def _records(
    numbered: Iterable[Row], delimiter: str, options: Options, spaced: bool = False
) -> Iterator[Row]:
    """Yield the cells of each row that is not empty, with the number of its first line."""
    source = iter(numbered)
    consumed: list[Row] = []  # the lines of the current row
    retry: deque[Row] = deque()  # lines to parse again after an error

    def feed() -> Iterator[str]:
        while row := (retry.popleft() if retry else next(source, None)):
            consumed.append(row)
            yield "\n" if isinstance(row[1], BadRow) else row[1]

    quoting: Any = csv.QUOTE_NONE if options.plain_quotes else csv.QUOTE_MINIMAL
    dialect = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": spaced}
    reader = csv.reader(feed(), strict=True, **dialect)
    while True:
        consumed.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            hint = "If quotes in this file are plain text, add --plain-quotes"
            broken = BadRow(f"has a quote that does not close its cell. {hint}")
            yield consumed[0][0], too_large(options) if "field limit" in str(error) else broken
            retry.extendleft(
                reversed(consumed[1:])
            )  # an open quote has swallowed the rows below it
            reader = csv.reader(feed(), strict=True, **dialect)
            continue
        if any(isinstance(line, BadRow) for _, line in consumed):
            yield consumed[0][0], too_large(options)
        elif any(cell.strip() for cell in cells):
            yield consumed[0][0], cells


def _trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells at the end of a row."""
    return cells[: max(n for n, cell in enumerate(cells, 1) if cell.strip())]


def _header_candidates(
    head: list[Row], delimiter: str, options: Options
) -> Iterator[tuple[tuple[bool, bool, int], _Header]]:
    """Yield each row that could be the header with this delimiter, after its score.

    The best one names the text's column. Next best is the first row of names that is as wide as
    the rows below it.
    """
    records = [row for row in _records(head, delimiter, options) if isinstance(row[1], list)]
    for index, (line, cells) in enumerate(records[:_MAX_TITLE_ROWS]):
        names, width = [cell.strip() for cell in cells], len(_trimmed(cells))
        if (len(names) == 1) != (delimiter == _NO_DELIMITER):
            continue
        rest = [[cell.strip() for cell in row] for _, row in records[index + 1 :]]
        below = [row for row in rest if len(row) == len(names)]
        fits, is_first = 2 * len(below) >= len(rest), index == 0
        wanted = [column for column, name in enumerate(names) if is_wanted(name, options.field)]
        if wanted and any(len(_trimmed(row)) >= max(2, width) for _, row in records[:index]):
            # Below a full row, the word "text" could be a value in a column of categories.
            varied = 2 * len({row[wanted[0]] for row in below}) > len(below)
            if not (varied and _could_be_names(names)):
                continue
        if wanted or (fits and _could_be_names(names) and (width > 1 or is_first)):
            # The word "Text" alone may also be a title or data, so a row that fits scores higher.
            score = bool(wanted) and (fits or is_first), width > 1 and fits, -line
            spaced = width > 1 and all(
                cell.startswith(" ") and not cell.endswith(" ") for cell in cells[1:width]
            )
            yield score, _Header(line, names, delimiter, spaced, below)


def _find_header(
    path: Location, head: list[Row], options: Options, delimiters: str
) -> _Header | None:
    """Return the header among the first lines, or None if they are all blank."""
    found = [
        candidate
        for delimiter in delimiters + _NO_DELIMITER
        for candidate in _header_candidates(head, delimiter, options)
    ]
    if not any(isinstance(line, BadRow) or line.strip() for _, line in head):
        return None
    if not found:
        raise UserError(
            f"{path} has no header. Add a first line that names its columns, or read each line as "
            "a document with --format text --split line."
        )
    header = max(found, key=lambda pair: pair[0])[1]
    for name in header.names:
        if is_wanted(name, options.field) and header.names.count(name) > 1:
            raise UserError(f"{path} has two columns named '{name}'. Rename one.")
    known = options.field or any(is_wanted(name, None) for name in header.names)
    if not known and _is_doubtful(header):
        raise UserError(
            f"{path}, line {header.line} may be a header, a title or data. If it is the header, "
            "name the text's column with --field NAME. If not, add a line that names the columns."
        )
    return header


def _is_doubtful(header: _Header) -> bool:
    """Return whether the row may be data or a title, as nothing shows that it is a header."""
    names, rows = header.names, [row for row in header.below if row != header.names]
    # One of its cells recurs as a value in the same column.
    if any(name and name == cell for row in rows for name, cell in zip(names, row, strict=True)):
        return True
    # The next row looks more like the header: it is all names, above a column that has none.
    columns = zip(*rows[1:], strict=True)
    nameless = any(not any(_could_be_names([cell]) for cell in column) for column in columns)
    if len(rows) > 2 and all(rows[0]) and _could_be_names(rows[0]) and nameless:
        return True
    # A header shows itself by a word above a column of numbers or dates, or by common names.
    over_numbers = any(
        not _MISSING.fullmatch(name)
        and all(re.fullmatch(r"[-+]?\d[\d.,:/ TZ+-]*", cell) for cell in cells)
        for name, cells in zip(names, zip(*rows, strict=True), strict=False)
    )
    common = sum(bool(_COMMON_NAME.fullmatch(name)) for name in names)
    return not (over_numbers or 2 * common > len(list(filter(None, names))) or common > 1)


def _could_be_names(cells: list[str]) -> bool:
    return all(_NAME.fullmatch(cell) and cell.count(" ") < 3 for cell in cells)
