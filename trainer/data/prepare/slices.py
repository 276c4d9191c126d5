"""Finds the lines or the row groups of a slice: a range of a file's bytes.

As in Hadoop's input splits, a line or a row group belongs to the slice in which it starts. So the
slices of a file hold each row once, and each is read without the others.
"""

import io
from typing import IO, Any, NamedTuple

_SCAN_BYTES = 1 << 16


class Slice(NamedTuple):
    """One of `total` equal ranges of a file's bytes."""

    file_size: int = 0
    number: int = 0
    total: int = 1

    @property
    def start(self) -> int:
        return self.file_size * self.number // self.total

    @property
    def stop(self) -> int:
        return self.file_size * (self.number + 1) // self.total

    @property
    def size(self) -> int:
        return self.stop - self.start

    def row_groups(self, metadata: Any) -> range:
        """Return the Parquet row groups of this slice, by their share of the file's data."""
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        sizes = [max(1, group.total_byte_size) for group in groups]
        data_size, offset, owners = sum(sizes), 0, []
        for size in sizes:
            owners.append(offset * self.total // data_size)
            offset += size
        first = sum(owner < self.number for owner in owners)
        return range(first, first + owners.count(self.number))


WHOLE_FILE = Slice()


class SliceOfLines(io.RawIOBase):
    """A view of the lines that start in a slice of an uncompressed UTF-8 file."""

    def __init__(self, raw: IO[bytes], portion: Slice) -> None:
        self._raw, self._stop = raw, portion.stop
        self.start = raw.seek(_next_line(raw, portion.start, portion.stop))
        self._has_ended = self.start >= portion.stop
        self.lines_read = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._has_ended:
            return 0
        last_byte = self._stop - 1 - self._raw.tell()  # of the slice, counted from here
        data = self._raw.read(len(buffer))
        if (end := data.find(b"\n", max(0, last_byte))) >= 0:
            data, self._has_ended = data[: end + 1], True
        buffer[: len(data)] = data
        self.lines_read += data.count(b"\n")
        return len(data)


def _next_line(raw: IO[bytes], position: int, limit: int) -> int:
    """Return where the first line from `position` on starts, or `limit` if none starts before."""
    if position == 0:
        return 0
    position = raw.seek(position - 1)
    while position < limit and (block := raw.read(_SCAN_BYTES)):
        if (index := block.find(b"\n")) >= 0:
            return min(position + index + 1, limit)
        position += len(block)
    return limit
