"""Arrays in files, checked as they are read.

They are read with `pread` and not mapped: a mapped file that is cut short kills the process.
"""

import functools
import os
import weakref
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from meshmoe.launch.watchdog import waiting_for_disk
from meshmoe.trainer.errors import UserError

BLOCK_BYTES = 8192  # that one checksum covers
CHECKSUM_TYPE = "<u4"

_MOST_OPEN_FILES = 96
_PAGE, _MOST_PAGES = 1024, 1024  # single elements come from cached pages of this many
_MOST_READ = 1 << 30  # Linux reads under 2 GiB in one call

Stamp = tuple[int, int]  # a file's size, and when it was last written


class DamagedData(UserError):
    """A file does not hold what it did. A run that finds this saves before it stops."""


class Array(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, key: Any, /) -> Any: ...


class BlockChecksums:
    """The CRC-32 of each block of a stream of bytes."""

    def __init__(self) -> None:
        self._values, self._size = list[int](), 0

    def add(self, data: bytes | memoryview) -> None:
        rest = memoryview(data).cast("B")
        while rest:
            filled = self._size % BLOCK_BYTES
            part, rest = rest[: BLOCK_BYTES - filled], rest[BLOCK_BYTES - filled :]
            self._values.append(zlib.crc32(part, self._values.pop() if filled else 0))
            self._size += len(part)

    def array(self) -> np.ndarray:
        return np.array(self._values, CHECKSUM_TYPE)


def count_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)


@dataclass(frozen=True, eq=False)
class OnDisk:
    """A 1-D array in a file. Each read is held to the `checksums` or the `stamp`, if given."""

    path: Path
    dtype: str
    length: int
    offset: int = 0
    checksums: Array | None = None  # of the file's blocks, from its first byte
    stamp: Stamp | None = None
    remedy: str = "Restore it"

    @classmethod
    def unchanging(cls, path: Path, dtype: str, length: int, offset: int = 0) -> "OnDisk":
        """Open an array that has no checksums. Its file must stay as it is now."""
        return cls(path, dtype, length, offset, stamp=_stamp(path.stat()))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            start, stop, _ = key.indices(self.length)
            return self._read(start, stop)
        if isinstance(key, np.ndarray):
            first = key.min(initial=self.length)
            return self[first : key.max(initial=-1) + 1][key - first]
        page, place = divmod(range(self.length)[key], _PAGE)
        return _page(self, page)[place]

    def _read(self, start: int, stop: int) -> np.ndarray:
        if stop <= start:
            return np.empty(0, self.dtype)
        width = np.dtype(self.dtype).itemsize
        first, last = self.offset + start * width, self.offset + stop * width
        low, high = first, last
        if self.checksums is not None:
            low, high = first - first % BLOCK_BYTES, last + -last % BLOCK_BYTES
        data = self._bytes(low, high)
        if len(data) < last - low:
            raise DamagedData(f"{self.path} has been cut short. {self.remedy}.")
        if self.checksums is not None:
            self._verify(memoryview(data), low, self.checksums)
        return np.frombuffer(data, self.dtype, stop - start, first - low)

    def _bytes(self, low: int, high: int) -> bytes:
        try:
            with waiting_for_disk:
                file = _opened(self)
                starts = range(low, high, _MOST_READ)
                parts = [os.pread(file.number, min(_MOST_READ, high - at), at) for at in starts]
                changed = self.stamp and self.stamp != _stamp(os.fstat(file.number))
        except OSError as error:
            raise DamagedData(f"Cannot read {self.path}: {error.strerror}.") from None
        if changed:
            raise DamagedData(f"{self.path} was cut or rewritten while in use. {self.remedy}.")
        return b"".join(parts)

    def _verify(self, data: memoryview, low: int, checksums: Array) -> None:
        for at in range(0, len(data), BLOCK_BYTES):
            if zlib.crc32(data[at : at + BLOCK_BYTES]) != checksums[(low + at) // BLOCK_BYTES]:
                raise DamagedData(
                    f"{self.path} is damaged: the block at byte {low + at:,} fails its checksum. "
                    f"{self.remedy}."
                )


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


class _OpenFile:
    """Stays open while any thread reads from it, even after it has left the cache."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


@functools.lru_cache(_MOST_OPEN_FILES)
def _opened(array: OnDisk) -> _OpenFile:
    return _OpenFile(array.path)


@functools.lru_cache(_MOST_PAGES)
def _page(array: OnDisk, number: int) -> np.ndarray:
    return array[number * _PAGE : (number + 1) * _PAGE]
