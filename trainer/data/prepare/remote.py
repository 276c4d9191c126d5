"""Lists and opens inputs that are URLs, through fsspec."""

import gc
import glob
import io
from typing import TYPE_CHECKING, Any

from meshmoe.trainer.data.prepare.slices import Slice
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import file_version, requesting, require_readable

if TYPE_CHECKING:
    from upath import UPath

_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 1 << 16, 1 << 23
_BLOCKS_PER_SLICE = 16  # at least, so that little of the neighbouring slices is fetched
_CACHED_BLOCKS = 16  # Parquet's columns are read in turn, each from its own offset


def wildcard_root(pattern: "UPath") -> "UPath":
    """Return the longest leading part of a URL that has no wildcard."""
    return next(path for path in (pattern, *pattern.parents) if not glob.has_magic(path.path))


def list_url(pattern: "UPath") -> dict["UPath", tuple[int, str]]:
    """Return the size and the version of each file that a URL, a folder or a glob names.

    They are in the order of their paths, without the hidden ones.
    """
    if glob.has_magic(pattern.drive):
        raise UserError(f"INPUT: {pattern} has a wildcard in its bucket's name. Name the bucket.")
    root, fs = wildcard_root(pattern), pattern.fs
    require_readable("INPUT", root)
    with requesting(pattern):
        if root != pattern:
            matches = fs.glob(pattern.path, detail=True)
        else:
            matches = {pattern.path: fs.info(pattern.path)}
        found = {}
        for name, info in matches.items():
            if info["type"] == "file":
                found[name] = info
            elif not pattern.name.endswith("**"):  # which has matched the folder's files too
                found |= fs.find(name, detail=True)
    files, depth = {}, len(root.path.rstrip("/").split("/"))
    for name in sorted(found, key=lambda name: name.split("/")):
        # A console marks a folder with an empty object whose name ends in a slash.
        if all(part and part[0] != "." for part in name.split("/")[depth:]):
            path = pattern.with_segments(name)
            files[path] = _stamp(path, found[name])
    return files


def _stamp(path: "UPath", info: dict[str, Any]) -> tuple[int, str]:
    if info.get("size") is None:
        raise UserError(f"INPUT: the server of {path} does not give its size. Download it first.")
    return info["size"], file_version(info) or ""


class RemoteFile(io.RawIOBase):
    """A file in a store, read in cached blocks. Its client's errors become `OSError`s."""

    def __init__(self, path: "UPath", portion: Slice) -> None:
        """Open a file of which mostly `portion` will be read."""
        block = _MAX_BLOCK_BYTES
        if portion.total > 1:
            block = min(max(portion.size // _BLOCKS_PER_SLICE, _MIN_BLOCK_BYTES), block)
        self._has_blocks = not 0 < portion.file_size <= block
        cache: dict[str, Any] = {"cache_type": "all"}
        if self._has_blocks:
            cache = {"cache_type": "blockcache", "cache_options": {"maxblocks": _CACHED_BLOCKS}}
        self._path, self._file = path, io.BytesIO()
        with requesting(path):
            self._file = path.fs.open(path.path, "rb", block_size=block, **cache)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with requesting(self._path):
            return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def readinto(self, buffer: Any) -> int:
        with requesting(self._path):
            data = self._file.read(len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if not self.closed:
            self._file.close()
            if self._has_blocks:  # fsspec's block cache is in a reference cycle
                gc.collect()
        super().close()
