"""Tokenises text files for `data=text`, in memory that does not grow with the text.

A small text is tokenised into memory. The ids of a large one go to a cache on disk, named by a hash
of the text and the tokenizer. One process fills the cache under a lock, and every rank and every
later run reads from it. A remote text's entry is named by its files' versions instead.
"""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from meshmoe.launch.watchdog import note_progress, waiting_for_disk
from meshmoe.trainer import hub
from meshmoe.trainer.cache import cache_folder
from meshmoe.trainer.data.arrays import BlockChecksums, DiskArray
from meshmoe.trainer.data.remote import DataPath, RemotePath
from meshmoe.trainer.data.text_files import read_text
from meshmoe.trainer.data.tokenizer import Tokenizer
from meshmoe.trainer.data.tokens import Part
from meshmoe.trainer.errors import UserError

_MAX_IN_MEMORY_BYTES = 1 << 20  # of text
# A tokenizer needs over 100 bytes of memory for each byte of text, so it gets a little at a time.
_SEGMENT_BYTES, _BATCH_BYTES = 1 << 18, 1 << 20
_FILES_AHEAD, _PREFETCHED_BYTES = 64, 1 << 18  # of a remote folder, and of each such file
_CACHE_SECONDS = 30 * 86400  # for which an unused entry is kept
# Where a segment may end, best first. Pre-tokenizers split at the first three anyway, so those
# change no id.
_BOUNDARIES = [
    re.compile(rb"[!-~]\n(?=\w)"),  # a line break between ASCII characters
    re.compile(rb"\S\n(?=\S)"),  # any single line break
    re.compile(rb"\S(?= \S)"),  # before a single space
    re.compile(rb"(?s).(?=[^\x80-\xbf])"),  # between any two UTF-8 characters
]


class Text:
    """Text files, each of which is one document. With no tokenizer, the ids are the bytes."""

    def __init__(
        self,
        key: str,
        files: Sequence[DataPath],
        tokenizer: Tokenizer | None,
        *,
        final_newline: bool,
    ) -> None:
        self._key, self._files, self._tokenizer = key, files, tokenizer
        self._final_newline = final_newline
        if tokenizer is None:
            self._dtype = "u1"
        else:
            self._dtype = "<u2" if tokenizer.size <= 1 << 16 else "<u4"

    def open(self) -> Part:
        """Return the text's ids, tokenising it unless they are cached."""
        if versions := self._remote_versions():
            return self._from_cache(hashlib.sha256(repr((versions, self._final_newline)).encode()))
        digest, checksums, size = hashlib.sha256(), BlockChecksums(), 0
        for file_index, chunk in self._chunks():
            digest.update(b"%d:" % file_index + chunk)
            checksums.add(chunk)
            size += len(chunk)
            note_progress()
        if size <= _MAX_IN_MEMORY_BYTES:
            starts: list[int] = []
            ids = np.concatenate([np.empty(0, self._dtype), *self._ids(starts)])
            return _part(ids, starts)
        first = self._files[0].absolute()
        is_one_local_file = len(self._files) == 1 and isinstance(first, Path)
        if self._tokenizer is None and is_one_local_file and _is_verbatim(first, size):
            return Part(DiskArray(first, self._dtype, size, checksums=checksums.array()))
        return self._from_cache(digest)

    def _remote_versions(self) -> list[tuple[str, int, str | None]]:
        """Return what identifies a large remote text without reading it, or else nothing."""
        entries = [(str(file), file.stat()) for file in self._files if isinstance(file, RemotePath)]
        is_large = sum(entry.st_size for _, entry in entries) > _MAX_IN_MEMORY_BYTES
        if not (is_large and all(entry.version for _, entry in entries)):
            return []
        return [(url, entry.st_size, entry.version) for url, entry in entries]

    def _numbered_files(self) -> Iterator[tuple[int, DataPath]]:
        """Yield each file with its index, while the next remote ones are fetched."""
        for index, file in enumerate(self._files):
            for later in self._files[
                index + _FILES_AHEAD if index else 0 : index + _FILES_AHEAD + 1
            ]:
                if isinstance(later, RemotePath):
                    later.prefetch(0, _PREFETCHED_BYTES)
            yield index, file

    def _read(self, file: DataPath) -> Iterator[bytes]:
        return read_text(self._key, file, final_newline=self._final_newline)

    def _chunks(self) -> Iterator[tuple[int, bytes]]:
        """Yield the text in chunks, each with the index of its file."""
        for file_index, file in self._numbered_files():
            yield from ((file_index, chunk) for chunk in self._read(file))

    def _encoded(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the ids in chunks, each with the index of its file."""
        if self._tokenizer is None:
            yield from ((n, np.frombuffer(chunk, self._dtype)) for n, chunk in self._chunks())
            return
        for batch in self._batches():
            encoded = self._tokenizer.encode_texts([text for _, text in batch])
            for (file_index, _), ids in zip(batch, encoded, strict=True):
                yield file_index, np.array(ids, self._dtype)

    def _batches(self) -> Iterator[list[tuple[int, str]]]:
        """Yield batches of segments, which the tokenizer encodes in parallel."""
        batch, size = [], 0
        for file_index, file in self._numbered_files():
            for segment in _segments(self._read(file)):
                try:
                    batch.append((file_index, segment.decode()))
                except UnicodeDecodeError:
                    raise UserError(
                        f"{self._key}: {file} is not UTF-8 text, as a tokenizer needs. Convert it."
                    ) from None
                size += len(segment)
                if size >= _BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
        yield batch

    def _ids(self, starts: list[int]) -> Iterator[np.ndarray]:
        """Yield all ids in order, and append the offset at which each file begins to `starts`."""
        current, count = None, 0
        for file_index, ids in self._encoded():
            if file_index != current:
                starts.append(count)
            current, count = file_index, count + len(ids)
            note_progress()
            yield ids

    def _from_cache(self, digest: "hashlib._Hash") -> Part:
        """Return the ids from the cache, which is filled if need be. `digest` is the text's."""
        if self._tokenizer is not None:
            digest.update(self._tokenizer.files[hub.TOKENIZER])
            digest.update(repr(sorted(self._tokenizer.special_tokens_map.items())).encode())
        path = _cache_folder() / f"{digest.hexdigest()[:32]}.tokens"
        index = path.with_suffix(".npz")  # written last, so it marks a complete entry
        try:
            with contextlib.ExitStack() as stack:
                # Where the file system has no locks, each process writes the same entry.
                with waiting_for_disk, contextlib.suppress(NotImplementedError):
                    stack.enter_context(FileLock(path.with_suffix(".lock")))
                if not (path.exists() and zipfile.is_zipfile(index)):
                    _evict(path.parent)
                    self._write(path, index)
                os.utime(index)  # for `_evict`
            with np.load(index) as saved:
                length, starts, checksums = int(saved["length"]), saved["starts"], saved["sums"]
        except OSError as error:
            raise UserError(
                f"{self._key}: cannot keep the text's tokens in {path.parent}: {error.strerror}. "
                "Set XDG_CACHE_HOME to a folder with room, or use `meshmoe prepare`."
            ) from None
        remedy = "It is only a cache: delete it"
        return _part(
            DiskArray(path, self._dtype, length, checksums=checksums, remedy=remedy), starts
        )

    def _write(self, path: Path, index: Path) -> None:
        starts, checksums, length = list[int](), BlockChecksums(), 0
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            with Path(staging, path.name).open("wb") as file:
                for ids in self._ids(starts):
                    file.write(ids.data)
                    checksums.add(ids.data)
                    length += len(ids)
            np.savez(
                Path(staging, index.name), length=length, starts=starts, sums=checksums.array()
            )
            for target in (path, index):
                Path(staging, target.name).replace(target)


def _part(ids: np.ndarray | DiskArray, starts: Sequence[int]) -> Part:
    """Wrap ids as a `Part`. A single file gives no document boundaries."""
    return Part(ids, np.array(starts, np.int64) if len(starts) > 1 else None)


def _is_verbatim(path: DataPath, size: int) -> bool:
    """Return whether the file's bytes already are the text, so that it needs no cached copy."""
    with path.open("rb") as file:
        return path.stat().st_size == size and all(
            file.read(len(chunk)) == chunk for chunk in read_text("", path)
        )


def _segments(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Split text into segments of a little over `_SEGMENT_BYTES`, at the best boundary there."""
    pending = b""
    for chunk in chunks:
        pending += chunk
        while len(pending) >= 2 * _SEGMENT_BYTES:
            matches = (
                pattern.search(pending, _SEGMENT_BYTES, 2 * _SEGMENT_BYTES)
                for pattern in _BOUNDARIES
            )
            end = next((found.end() for found in matches if found), _SEGMENT_BYTES)
            yield pending[:end]
            pending = pending[end:]
    if found := _BOUNDARIES[0].search(pending, _SEGMENT_BYTES):
        yield pending[: found.end()]
        pending = pending[found.end() :]
    if pending:
        yield pending


def _cache_folder() -> Path:
    """Return the cache folder, or a temporary one if that cannot be written."""
    folder = cache_folder() / "text"
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder.absolute() if os.access(folder, os.W_OK) else Path(_temporary_folder().name)


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """Return a folder private to this process, for a node whose home folder is read-only."""
    return tempfile.TemporaryDirectory(prefix="meshmoe-")


def _evict(folder: Path) -> None:
    """Delete the entries that no run has opened for a month, and those left half written."""
    for path in [*folder.glob("*.*"), *folder.glob("*/*")]:
        index = path.with_suffix(".npz")
        with contextlib.suppress(OSError):
            if time.time() - (index if index.exists() else path).stat().st_mtime > _CACHE_SECONDS:
                path.unlink()
