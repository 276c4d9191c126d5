r"""Streams the rows of a JSON file that is not JSON Lines, such as one large array.

The standard library's `raw_decode` does the parsing, on a window that slides over the file, and
tells where each row ends. The row's text then goes to the workers as a line of JSON Lines would, so
both layouts give the same tokens. ijson cannot promise that: it rejects the `NaN` that `json.dump`
writes, respells numbers, and silently turns a lone `\ud83d` into another character.
"""

import json
import re
from collections.abc import Iterator
from typing import IO

from meshmoe.trainer.data.prepare.options import Options, too_large
from meshmoe.trainer.data.prepare.readers import BLOCK_CHARACTERS, Row
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import Location

_DECODER = json.JSONDecoder(strict=False, parse_int=str)  # `int` refuses very long numbers
_SEPARATORS = re.compile(r"[\s,\ufeff]*")  # concatenated files have a byte-order mark each
_LONGEST_LITERAL = 16  # an error this near the window's end may be a literal or an escape cut off


def json_rows(path: Location, text: IO[str], options: Options) -> Iterator[Row]:
    """Yield the JSON text of each element of an array, or of each value in a sequence of them."""
    window, in_array = _Window(path, text, options), False
    while (character := window.skip_separators()) or in_array:
        if character == ("]" if in_array else "["):
            window.take(1)
            in_array = not in_array
            continue
        line, row = window.line, window.take_value()
        yield line, too_large(options) if len(row) > options.max_document_size else row


class _Window:
    """The part of a file that has been read but not yet consumed."""

    def __init__(self, path: Location, text: IO[str], options: Options) -> None:
        self._path, self._text, self._options = path, text, options
        self._buffer, self._start = "", 0
        self.line = 1  # of the next character

    def take(self, size: int) -> str:
        """Consume and return the next `size` characters."""
        taken = self._buffer[self._start : self._start + size]
        self._start += size
        self.line += taken.count("\n")
        return taken

    def skip_separators(self) -> str:
        """Consume white space and commas. Return the next character, or "" at the end."""
        while True:
            separators = _SEPARATORS.match(self._buffer, self._start)
            assert separators is not None
            self.take(len(separators[0]))
            if self._start < len(self._buffer) or not self._read_more():
                return self._buffer[self._start : self._start + 1]

    def take_value(self) -> str:
        """Consume and return the text of one JSON value, reading until it is complete."""
        while True:
            try:
                size = _DECODER.raw_decode(self._buffer, self._start)[1] - self._start
            except RecursionError:
                raise UserError(f"{self._path}, line {self.line} is nested too deeply.") from None
            except json.JSONDecodeError as error:
                near_end = len(self._buffer) - error.pos < _LONGEST_LITERAL
                is_incomplete = near_end or error.msg.startswith("Unterminated")
                line = self.line + self._buffer.count("\n", self._start, error.pos)
                if is_incomplete and self._read_more():
                    continue
                cause = "it ends early" if is_incomplete else error.msg.removesuffix(" at")
                raise UserError(
                    f"{self._path}, line {line} is not valid JSON: {cause}. Fix it: only in JSON "
                    "Lines can the rows after a broken one be found."
                ) from None
            # A bare number that is cut off, as in `1.` or `1.5e-`, parses too, but is not complete.
            is_number = self._buffer[self._start + size - 1].isdigit()
            may_continue = is_number and len(self._buffer) - self._start - size <= 2
            if not (may_continue and self._read_more()):
                return self.take(size)

    def _read_more(self) -> bool:
        """Extend the window, by doubling it for a long row. Return False at the end of the file."""
        rest = self._buffer[self._start :]
        if len(rest) > self._options.max_document_size:
            raise UserError(f"{self._path}, line {self.line} {too_large(self._options)}.")
        more = self._text.read(max(BLOCK_CHARACTERS, len(rest)))
        self._buffer, self._start = rest + more, 0
        return bool(more)
