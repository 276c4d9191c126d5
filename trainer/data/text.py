"""Turns text files into ids, in memory that does not grow with the text.

The ids of a large text go to a cache on disk, under a digest of the text and the tokenizer. So one
process tokenises it, and every rank and every later run reads the result.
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
from meshmoe.trainer.data.arrays import BlockChecksums, OnDisk
from meshmoe.trainer.data.files import read_text
from meshmoe.trainer.data.tokenizer import Tokenizer
from meshmoe.trainer.data.tokens import Part
from meshmoe.trainer.errors import UserError

_LARGEST_IN_MEMORY = 1 << 20  # bytes of text
_PIECE_BYTES, _BATCH_BYTES = 1 << 18, 1 << 20  # a tokenizer takes over 100 bytes for each
_SECONDS_KEPT = 30 * 86400  # after its last use
# Where text is cut for the tokenizer, best first. The first three are where it splits words too.
_SEAMS = [
    re.compile(seam)
    for seam in (rb"[!-~]\n(?=\w)", rb"\S\n(?=\S)", rb"\S(?= \S)", rb"(?s).(?=[^\x80-\xbf])")
]


class Text:
    """Files of which each is a document. With no tokenizer, its ids are its bytes."""

    def __init__(
        self, key: str, files: Sequence[Path], tokenizer: Tokenizer | None, *, ended: bool
    ) -> None:
        self._key, self._files, self._tokenizer, self._ended = key, files, tokenizer, ended
        size = tokenizer.size if tokenizer else 256
        self._dtype = "u1" if tokenizer is None else "<u2" if size <= 1 << 16 else "<u4"

    def open(self) -> Part:
        digest, checksums, size = hashlib.sha256(), BlockChecksums(), 0
        for number, chunk in self._chunks():
            digest.update(b"%d:" % number + chunk)
            checksums.add(chunk)
            size += len(chunk)
            note_progress()
        if size <= _LARGEST_IN_MEMORY:
            starts: list[int] = []
            ids = np.concatenate([np.empty(0, self._dtype), *self._ids(starts)])
            return _part(ids, starts)
        first = self._files[0].absolute()
        if self._tokenizer is None and len(self._files) == 1 and _is_as_read(first, size):
            return Part(OnDisk(first, self._dtype, size, checksums=checksums.array()))
        if self._tokenizer is not None:
            digest.update(self._tokenizer.files[hub.TOKENIZER])
            digest.update(repr(sorted(self._tokenizer.marks.items())).encode())
        return self._from_cache(_cache() / f"{digest.hexdigest()[:32]}.tokens")

    def _chunks(self) -> Iterator[tuple[int, bytes]]:
        for number, file in enumerate(self._files):
            yield from ((number, chunk) for chunk in read_text(self._key, file, ended=self._ended))

    def _encoded(self) -> Iterator[tuple[int, np.ndarray]]:
        if self._tokenizer is None:
            yield from ((n, np.frombuffer(chunk, self._dtype)) for n, chunk in self._chunks())
            return
        for batch in self._batches():
            encoded = self._tokenizer.encode_texts([text for _, text in batch])
            for (number, _), ids in zip(batch, encoded, strict=True):
                yield number, np.array(ids, self._dtype)

    def _batches(self) -> Iterator[list[tuple[int, str]]]:
        batch, size = [], 0
        for number, file in enumerate(self._files):
            for piece in _pieces(read_text(self._key, file, ended=self._ended)):
                try:
                    batch.append((number, piece.decode()))
                except UnicodeDecodeError:
                    raise UserError(
                        f"{self._key}: {file} is not UTF-8 text, as a tokenizer needs. Convert it."
                    ) from None
                if (size := size + len(piece)) >= _BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
        yield batch

    def _ids(self, starts: list[int]) -> Iterator[np.ndarray]:
        """Yield all ids in order, and add where each file starts to `starts`."""
        current, count = None, 0
        for number, ids in self._encoded():
            if number != current:
                starts.append(count)
            current, count = number, count + len(ids)
            note_progress()
            yield ids

    def _from_cache(self, path: Path) -> Part:
        index = path.with_suffix(".npz")  # written last
        try:
            with contextlib.ExitStack() as stack:
                with waiting_for_disk, contextlib.suppress(NotImplementedError):  # no locks
                    stack.enter_context(FileLock(path.with_suffix(".lock")))
                if not (path.exists() and zipfile.is_zipfile(index)):
                    _evict(path.parent)
                    self._write(path, index)
                os.utime(index)
            with np.load(index) as saved:
                length, starts, checksums = int(saved["length"]), saved["starts"], saved["sums"]
        except OSError as error:
            raise UserError(
                f"{self._key}: cannot keep the text's tokens in {path.parent}: {error.strerror}. "
                "Set XDG_CACHE_HOME to a folder with room, or use `meshmoe prepare`."
            ) from None
        remedy = "It is only a cache: delete it"
        return _part(OnDisk(path, self._dtype, length, checksums=checksums, remedy=remedy), starts)

    def _write(self, path: Path, index: Path) -> None:
        starts, checksums, length = list[int](), BlockChecksums(), 0
        with tempfile.TemporaryDirectory(dir=path.parent) as aside:
            with Path(aside, path.name).open("wb") as file:
                for ids in self._ids(starts):
                    file.write(ids.data)
                    checksums.add(ids.data)
                    length += len(ids)
            np.savez(Path(aside, index.name), length=length, starts=starts, sums=checksums.array())
            for target in (path, index):
                Path(aside, target.name).replace(target)


def _part(ids: np.ndarray | OnDisk, starts: Sequence[int]) -> Part:
    return Part(ids, np.array(starts, np.int64) if len(starts) > 1 else None)


def _is_as_read(path: Path, size: int) -> bool:
    """Return whether the file's own bytes are the text, so that it needs no copy."""
    with path.open("rb") as file:
        return path.stat().st_size == size and all(
            file.read(len(chunk)) == chunk for chunk in read_text("", path)
        )


def _pieces(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Cut a text anew, at the first good seam after each `_PIECE_BYTES`."""
    held = b""
    for chunk in chunks:
        held += chunk
        while len(held) >= 2 * _PIECE_BYTES:
            seams = (seam.search(held, _PIECE_BYTES, 2 * _PIECE_BYTES) for seam in _SEAMS)
            end = next((found.end() for found in seams if found), _PIECE_BYTES)
            yield held[:end]
            held = held[end:]
    if found := _SEAMS[0].search(held, _PIECE_BYTES):
        yield held[: found.end()]
        held = held[found.end() :]
    if held:
        yield held


def _cache() -> Path:
    folder = cache_folder() / "text"
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder.absolute() if os.access(folder, os.W_OK) else Path(_scratch().name)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Return this process's own folder, for a node on which the home folder is read-only."""
    return tempfile.TemporaryDirectory(prefix="meshmoe-")


def _evict(folder: Path) -> None:
    """Delete what no run has opened for a month, and what a killed one left half written."""
    for path in [*folder.glob("*.*"), *folder.glob("*/*")]:
        index = path.with_suffix(".npz")
        with contextlib.suppress(OSError):
            if time.time() - (index if index.exists() else path).stat().st_mtime > _SECONDS_KEPT:
                path.unlink()
