"""One-dimensional arrays in files that detect damage as they are read.

Each read is verified against a CRC-32 for each block if the file has checksums, and otherwise
against the size and modification time that the file had when it was opened. Reads use `pread`
rather than `mmap`, because touching a mapped file that has been truncated kills the process with
SIGBUS, before it can save a checkpoint. A file in a store is read through its cache, which holds it
to the version that was opened.
"""

import errno
import functools
import os
import weakref
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from meshmoe.launch.watchdog import waiting_for_disk
from meshmoe.trainer.data.remote import DataPath, RemotePath
from meshmoe.trainer.errors import UserError

BLOCK_BYTES = 8192  # covered by one checksum
CHECKSUM_TYPE = "<u4"

_MAX_OPEN_FILES = 96
_MAX_READ_BYTES = 1 << 30  # Linux reads less than 2 GiB in one call
# Single elements, as a binary search reads them, come from a cache of pages.
_PAGE_ELEMENTS = 1024
_MAX_CACHED_PAGES = 1024

Stamp = tuple[int, int]  # a file's size and modification time


class DamagedData(UserError):
    """A data file has changed or is corrupt. The training loop saves before it stops on this."""


class UnreachableData(DamagedData):
    """A store's client has given up. The loop saves on this too, but the data is intact."""


class Array(Protocol):
    """What `np.ndarray` and `DiskArray` have in common."""

    def __len__(self) -> int: ...
    def __getitem__(self, key: Any, /) -> Any: ...


class BlockChecksums:
    """Computes the CRC-32 of each block of bytes that arrive in chunks of any size."""

    def __init__(self) -> None:
        self._checksums: list[int] = []
        self._size = 0

    def add(self, data: bytes | memoryview) -> None:
        """Append bytes, continuing the last block if it is not full."""
        rest = memoryview(data).cast("B")
        while rest:
            filled = self._size % BLOCK_BYTES
            chunk, rest = rest[: BLOCK_BYTES - filled], rest[BLOCK_BYTES - filled :]
            running_crc = self._checksums.pop() if filled else 0
            self._checksums.append(zlib.crc32(chunk, running_crc))
            self._size += len(chunk)

    def array(self) -> np.ndarray:
        """Return the checksums as they are stored on disk."""
        return np.array(self._checksums, CHECKSUM_TYPE)


def count_blocks(size: int) -> int:
    """Return how many checksums cover `size` bytes. The last block may be short."""
    return -(-size // BLOCK_BYTES)


@dataclass(frozen=True, eq=False)
class DiskArray:
    """A 1-D array in a file. Each read is verified against `checksums` or `stamp`, if given."""

    path: DataPath
    dtype: str
    length: int
    offset: int = 0  # in bytes
    checksums: Array | None = None  # of the file's blocks, counted from its first byte
    stamp: Stamp | None = None
    remedy: str = "Restore it"  # ends the error message

    def __post_init__(self) -> None:
        if isinstance(self.path, RemotePath):
            self.path.register()

    @classmethod
    def stamped(cls, path: DataPath, dtype: str, length: int, offset: int = 0) -> "DiskArray":
        """Open an array that has no checksums. Reads fail once its file is modified."""
        stamp = None if isinstance(path, RemotePath) else _stamp(path.stat())
        return cls(path, dtype, length, offset, stamp=stamp)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, key: Any) -> Any:
        """Read a contiguous slice, an array of nearby indices, or one element."""
        if isinstance(key, slice):
            start, stop, _ = key.indices(self.length)
            return self._read(start, stop)
        if isinstance(key, np.ndarray):
            first = key.min(initial=self.length)
            return self[first : key.max(initial=-1) + 1][key - first]
        index = range(self.length)[key]  # checks the bounds, and resolves a negative index
        page, index_in_page = divmod(index, _PAGE_ELEMENTS)
        return _read_page(self, page)[index_in_page]

    def prefetch(self, start: int, stop: int) -> None:
        """Start to fetch a slice and its checksums, if the file is remote."""
        if not isinstance(self.path, RemotePath) or (stop := min(stop, self.length)) <= start:
            return
        itemsize = np.dtype(self.dtype).itemsize
        begin, end = self.offset + start * itemsize, self.offset + stop * itemsize
        self.path.prefetch(begin, end)
        if isinstance(self.checksums, DiskArray):  # they are read by the page
            first, last = begin // BLOCK_BYTES, count_blocks(end)
            self.checksums.prefetch(first - first % _PAGE_ELEMENTS, last + -last % _PAGE_ELEMENTS)

    def _read(self, start: int, stop: int) -> np.ndarray:
        if stop <= start:
            return np.empty(0, self.dtype)
        itemsize = np.dtype(self.dtype).itemsize
        begin, end = self.offset + start * itemsize, self.offset + stop * itemsize
        read_begin, read_end = begin, end
        if self.checksums is not None:  # only complete blocks can be verified
            read_begin, read_end = begin - begin % BLOCK_BYTES, count_blocks(end) * BLOCK_BYTES
        data = self._read_bytes(read_begin, read_end)
        if len(data) < end - read_begin:
            raise DamagedData(f"{self.path} has been cut short. {self.remedy}.")
        if self.checksums is not None:
            self._verify(memoryview(data), read_begin, self.checksums)
        return np.frombuffer(data, self.dtype, stop - start, begin - read_begin)

    def _read_remote(self, path: RemotePath, begin: int, end: int) -> bytes:
        try:
            return path.read_range(begin, end)
        except OSError as error:
            if error.errno in (errno.ESTALE, errno.ENOENT):
                message = f"{path} was replaced or deleted while in use. {self.remedy}."
                raise DamagedData(message) from None
            raise UnreachableData(
                f"The store did not serve {path}: {error.strerror}. Run the same command once it "
                "does."
            ) from None

    def _read_bytes(self, begin: int, end: int) -> bytes:
        if isinstance(self.path, RemotePath):
            return self._read_remote(self.path, begin, end)
        try:
            with waiting_for_disk:
                file = _open_file(self)
                chunks = [
                    os.pread(file.descriptor, min(_MAX_READ_BYTES, end - position), position)
                    for position in range(begin, end, _MAX_READ_BYTES)
                ]
                changed = self.stamp and self.stamp != _stamp(os.fstat(file.descriptor))
        except OSError as error:
            raise DamagedData(f"Cannot read {self.path}: {error.strerror}.") from None
        if changed:
            raise DamagedData(
                f"{self.path} was truncated or rewritten while in use. {self.remedy}."
            )
        return b"".join(chunks)

    def _verify(self, data: memoryview, begin: int, checksums: Array) -> None:
        for start in range(0, len(data), BLOCK_BYTES):
            expected = checksums[(begin + start) // BLOCK_BYTES]
            if zlib.crc32(data[start : start + BLOCK_BYTES]) != expected:
                raise DamagedData(
                    f"{self.path} is damaged: the block at byte {begin + start:,} fails its "
                    f"checksum. {self.remedy}."
                )


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


class _OpenFile:
    """A descriptor that stays open while any thread reads from it, even after cache eviction."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


@functools.lru_cache(_MAX_OPEN_FILES)
def _open_file(array: DiskArray) -> _OpenFile:
    assert isinstance(array.path, Path)
    return _OpenFile(array.path)


@functools.lru_cache(_MAX_CACHED_PAGES)
def _read_page(array: DiskArray, page: int) -> np.ndarray:
    return array[page * _PAGE_ELEMENTS : (page + 1) * _PAGE_ELEMENTS]
