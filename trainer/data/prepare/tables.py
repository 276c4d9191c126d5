"""CSV and TSV, as spreadsheets save them. Python's reader is used, as it knows each row's line."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from meshmoe.trainer.data.prepare.fields import is_wanted
from meshmoe.trainer.data.prepare.options import BadRow, Options, too_large
from meshmoe.trainer.data.prepare.readers import Row, lines
from meshmoe.trainer.errors import UserError

_LINES_LOOKED_AT = 200
_MOST_TITLE_ROWS = 20
_NO_DELIMITER = "\x1f"  # for a single column, in which a comma is text
_NAME = re.compile(r"|[^\W\d][^.!?\n]{0,40}")
_MISSING = re.compile(r"|n/?a|nan|nil|null|none|unknown|missing|tbd", re.IGNORECASE)
_USUAL_NAME = re.compile(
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
    below: list[list[str]]  # the first rows that are as wide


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
    source, taken, again = iter(numbered), list[Row](), deque[Row]()

    def feed() -> Iterator[str]:
        while row := (again.popleft() if again else next(source, None)):
            taken.append(row)
            yield "\n" if isinstance(row[1], BadRow) else row[1]

    quoting: Any = csv.QUOTE_NONE if options.plain_quotes else csv.QUOTE_MINIMAL
    dialect = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": spaced}
    reader = csv.reader(feed(), strict=True, **dialect)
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
            again.extendleft(reversed(taken[1:]))  # an open quote takes in the rows below it
            reader = csv.reader(feed(), strict=True, **dialect)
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
            if (len(names) == 1) != (delimiter == _NO_DELIMITER):
                continue
            rest = [[cell.strip() for cell in row] for _, row in records[index + 1 :]]
            below = [row for row in rest if len(row) == len(names)]
            fits = 2 * len(below) >= len(rest)
            wanted = [n for n, name in enumerate(names) if is_wanted(name, options.field)]
            if wanted and any(len(_trimmed(row)) >= max(2, width) for _, row in records[:index]):
                # Under a full row, the word "text" may as well be a cell in a column of kinds.
                varied = 2 * len({row[wanted[0]] for row in below}) > len(below)
                if not (varied and _could_be_names(names)):
                    continue
            if wanted or (fits and _could_be_names(names) and (width > 1 or not index)):
                # A title may be the one word "Text", and a cell of the data too.
                rank = bool(wanted) and (fits or not index), width > 1 and fits, -line
                spaced = width > 1 and all(c[:1] == " " != c[-1:] for c in cells[1:width])
                found.append((rank, _Header(line, names, delimiter, spaced, below)))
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
    known = options.field or any(is_wanted(name, None) for name in header.names)
    if not known and _may_be_no_header(header):
        raise UserError(
            f"{path}, line {header.line} may be a header, a title or data. If it is the header, "
            "name the text's column with --field NAME. If not, add a line that names the columns."
        )
    return header


def _may_be_no_header(header: _Header) -> bool:
    """A row is lost if it is taken for the header, so something must show that it is one."""
    names, rows = header.names, [row for row in header.below if row != header.names]
    if any(name and name == cell for row in rows for name, cell in zip(names, row, strict=True)):
        return True
    # The next row is all names, above a column that has none.
    columns = zip(*rows[1:], strict=True)
    nameless = any(not any(_could_be_names([cell]) for cell in column) for column in columns)
    if len(rows) > 2 and all(rows[0]) and _could_be_names(rows[0]) and nameless:
        return True
    over_numbers = any(
        not _MISSING.fullmatch(name)
        and all(re.fullmatch(r"[-+]?\d[\d.,:/ TZ+-]*", cell) for cell in cells)
        for name, cells in zip(names, zip(*rows, strict=True), strict=False)
    )
    usual = sum(bool(_USUAL_NAME.fullmatch(name)) for name in names)
    return not (over_numbers or 2 * usual > len(list(filter(None, names))) or usual > 1)


def _could_be_names(cells: list[str]) -> bool:
    return all(_NAME.fullmatch(cell) and cell.count(" ") < 3 for cell in cells)
