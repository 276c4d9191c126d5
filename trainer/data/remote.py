"""Data paths that are URLs, with as much of `Path`'s interface as opening data needs.

A `UPath` makes a request for each question, and opening a corpus asks several of each shard. A
`RemotePath` answers from one listing of its folder, which also fixes the version of each file for
the run. It reads through a `BlockCache`.
"""

import errno
import fnmatch
import functools
import glob
import io
import multiprocessing
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeAlias

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.trainer.data.block_cache import CHUNK_BYTES, BlockCache, RemoteFile
from meshmoe.trainer.data.ranges import Client, Entry
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import locate, require_readable, require_readable_once

DataPath: TypeAlias = "Path | RemotePath"

_CHUNKS_AHEAD = 8  # of a text that is read from start to end


def data_path(key: str, path: str, cache: BlockCache) -> DataPath:
    """Return a `Path`, or a `RemotePath` for a URL. A store that cannot be read is refused."""
    if isinstance(location := locate(path, key), Path):
        return location
    # The check gives up quickly. Of many ranks some would be throttled, so they leave it out.
    rank = rank_from_environment()
    if rank.index == 0 if rank else multiprocessing.parent_process() is None:
        require_readable_once(key, path)
    protocol, _, rest = path.partition("://")
    scheme = f"{protocol.lower()}://"
    return RemotePath(scheme, PurePosixPath(rest), _Snapshot(Client(path), cache))


def require_exists(key: str, path: DataPath) -> None:
    """Refuse a path that does not exist, and say so if its bucket does not either."""
    if not path.exists():
        require_readable(key, str(path))
        raise UserError(f"{key}: {path.absolute()} does not exist. Check the path.")


@dataclass
class _Snapshot:
    """What the store has said so far, by URL."""

    client: Client
    cache: BlockCache
    entries: dict[str, Entry | None] = field(default_factory=dict)
    listings: dict[str, dict[str, Entry]] = field(default_factory=dict)
    files: dict[str, RemoteFile] = field(default_factory=dict)


@dataclass(frozen=True, order=True)
class RemotePath:
    """A path in a store. It sorts as a `Path` does, and its errors are `OSError`s."""

    _scheme: str
    _path: PurePosixPath
    _snapshot: _Snapshot = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self._scheme}{self._path}"

    def __truediv__(self, name: str) -> "RemotePath":
        return replace(self, _path=self._path / name)

    @property
    def name(self) -> str:
        return self._path.name

    @property
    def stem(self) -> str:
        return self._path.stem

    @property
    def suffix(self) -> str:
        return self._path.suffix

    @property
    def parts(self) -> tuple[str, ...]:
        return self._path.parts

    @property
    def parent(self) -> "RemotePath":
        return replace(self, _path=self._path.parent)

    def with_suffix(self, suffix: str) -> "RemotePath":
        return replace(self, _path=self._path.with_suffix(suffix))

    def relative_to(self, other: "RemotePath") -> PurePosixPath:
        return self._path.relative_to(other._path)

    def absolute(self) -> "RemotePath":
        return self

    resolve = absolute

    def exists(self) -> bool:
        return self._entry is not None

    def is_dir(self) -> bool:
        return self._entry is not None and self._entry.is_dir

    def is_file(self) -> bool:
        return self._entry is not None and not self._entry.is_dir

    def stat(self) -> Entry:
        if self._entry is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return self._entry

    def iterdir(self) -> Iterator["RemotePath"]:
        return (self / name for name in self.listing())

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        """Yield the matches below this folder. As in a shell, `*` matches no hidden file."""
        first, _, rest = pattern.partition("/")
        names = fnmatch.filter(self.listing(), first) if self.is_dir() else []
        for name in names:
            if first.startswith(".") or not name.startswith("."):
                yield from (self / name).glob(rest) if rest else [self / name]

    def expand(self) -> list["RemotePath"]:
        """Return the paths that this one matches as a pattern, as `glob.glob` does."""
        root = self
        while glob.has_magic(str(root._path)):
            root = root.parent
        if root == self:
            return [self] if self.exists() else []
        return list(root.glob(str(self.relative_to(root)))) if root.parts else []

    def open(self, mode: str = "r", **text_options: Any) -> IO[Any]:
        """Open the file to read. Bytes are fetched as they are asked for, and text ahead."""
        if mode == "rb":
            return _Reader(self, chunks_ahead=0)  # type: ignore[return-value]
        return io.TextIOWrapper(io.BufferedReader(_Reader(self, _CHUNKS_AHEAD)), **text_options)

    def read_bytes(self) -> bytes:
        return self.read_range(0, self.stat().st_size)

    def read_range(self, begin: int, end: int) -> bytes:
        """Return a range of bytes, which is cut short at the end of the file."""
        return self.cache.read(self._file, begin, end)

    def prefetch(self, begin: int, end: int) -> None:
        """Start to fetch a range of bytes into the cache."""
        self.cache.prefetch(self._file, begin, end)

    def register(self) -> None:
        """Tell the cache that samples are read from this file."""
        self.cache.add(self._file)

    @property
    def cache(self) -> BlockCache:
        return self._snapshot.cache

    @functools.cached_property
    def _file(self) -> RemoteFile:
        snapshot, url, entry = self._snapshot, str(self), self.stat()
        fetch = functools.partial(snapshot.client.read, url, entry)
        return snapshot.files.setdefault(url, RemoteFile(url, entry.st_size, fetch))

    @functools.cached_property
    def _entry(self) -> Entry | None:
        snapshot, url = self._snapshot, str(self)
        if url not in snapshot.entries:
            folder = snapshot.entries.get(parent := str(self.parent))
            if parent in snapshot.listings or (folder is not None and folder.is_dir):
                snapshot.entries[url] = self.parent.listing().get(self.name)
            else:  # the parent may be huge, or not ours to list
                snapshot.entries[url] = snapshot.client.entry(url)
        return snapshot.entries[url]

    def listing(self) -> dict[str, Entry]:
        """Return what this folder holds, by name. It answers all later questions about those."""
        snapshot, url = self._snapshot, str(self)
        if url not in snapshot.listings:
            snapshot.listings[url] = snapshot.client.entries(url)
        return snapshot.listings[url]


class _Reader(io.RawIOBase):
    """Reads a remote file in order, and keeps `chunks_ahead` requests in flight."""

    def __init__(self, path: RemotePath, chunks_ahead: int) -> None:
        self._path, self._position, self._prefetched = path, 0, 0
        self._bytes_ahead = chunks_ahead * CHUNK_BYTES

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        while self._bytes_ahead and self._prefetched < self._position + self._bytes_ahead:
            self._path.prefetch(self._prefetched, self._prefetched + CHUNK_BYTES)
            self._prefetched += CHUNK_BYTES
        data = self._path.read_range(self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
