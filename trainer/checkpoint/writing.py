"""Makes a folder appear whole or not at all: written aside, flushed to disk, and renamed."""

import contextlib
import errno
import fcntl
import hashlib
import json
import math
import os
import secrets
import shutil
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from meshmoe.launch.watchdog import note_progress, waiting_for_disk
from meshmoe.trainer.checkpoint.format import (
    FORMAT,
    MANIFEST,
    STATE,
    TENSORS,
    FileRecord,
    Kind,
    Manifest,
    RunState,
    TensorRecord,
    to_json,
)
from meshmoe.trainer.errors import UserError

UNFINISHED = ".unfinished-"
_BLOCK_BYTES = 1 << 22
_STORED_AS = {"float32": ("F32", 4), "bfloat16": ("BF16", 2), "float16": ("F16", 2)}


@waiting_for_disk
def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # some cannot flush a folder
            raise
    finally:
        os.close(descriptor)


class ChecksummedFile:
    """Open only while it is written to, so that thousands can be filled side by side."""

    @waiting_for_disk
    def __init__(self, path: Path, start: bytes) -> None:
        self.path, self._size, self._digest = path, 0, hashlib.sha256()
        path.touch(exist_ok=False)
        self.append(memoryview(start))

    @waiting_for_disk
    def append(self, data: memoryview) -> None:
        with self.path.open("ab") as file:
            for start in range(0, len(data), _BLOCK_BYTES):
                file.write(block := data[start : start + _BLOCK_BYTES])
                self._digest.update(block)
                note_progress()
        self._size += len(data)

    def finish(self) -> FileRecord:
        _flush(self.path)
        return FileRecord(self._size, self._digest.hexdigest())


def safetensors_header(
    shapes: Mapping[str, Sequence[int]],
    metadata: Mapping[str, str],
    dtypes: Mapping[str, str] | None = None,
) -> bytes:
    """For tensors that follow in this order, by default fp32. The library wants all at once."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, shape in shapes.items():
        code, size = _STORED_AS[dtypes[name] if dtypes else "float32"]
        start, end = end, end + size * math.prod(shape)
        entries[name] = {"dtype": code, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def seal(
    folder: Path,
    kind: Kind,
    files: Mapping[str, FileRecord],
    state: RunState,
    tensors: Mapping[str, TensorRecord],
    carried: Mapping[str, bytes],
) -> None:
    """Add the JSON files and the `carried` ones to a folder whose tensor `files` are finished."""
    texts = {**carried, STATE: to_json(state), TENSORS: to_json(tensors, indent=None)}
    records = {name: ChecksummedFile(folder / name, text).finish() for name, text in texts.items()}
    ChecksummedFile(
        folder / MANIFEST, to_json(Manifest(FORMAT, kind, records | dict(files)))
    ).finish()
    _flush(folder)


@waiting_for_disk
def publish(aside: Path, target: Path) -> None:
    aside.rename(target)
    for folder in (target.parent, target.parent.parent):  # the first may be new as well
        with contextlib.suppress(PermissionError):
            _flush(folder)


def aside_in(parent: Path, token: str | None = None) -> Path:
    return parent / f"{UNFINISHED}{token or secrets.token_hex(6)}"


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Yield whether this process got the folder's lock. The kernel frees a dead one's."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            yield False
        else:
            yield True
    finally:
        os.close(descriptor)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


@contextlib.contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """For one process. Yields the folder to fill, which then becomes `target`.

    It first deletes what killed commands have left beside it. A lock may not reach another host,
    so of those it takes only the ones for the same target.
    """
    target = target.resolve()
    host, name = _digest(socket.gethostname()), _digest(target.name)
    aside = aside_in(target.parent, f"{host}.{name}.{secrets.token_hex(4)}")
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} already exists. Choose another, or delete it.")
        for pattern in (f"{host}.*.*", f"*.{name}.*"):
            for left in target.parent.glob(UNFINISHED + pattern):
                with contextlib.suppress(OSError), _locked(left) as is_dead:
                    if is_dead and any(left.iterdir()):  # an empty one may be about to be locked
                        shutil.rmtree(left)
        aside.mkdir(parents=True)
        with _locked(aside):
            yield aside
            publish(aside, target)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(aside, ignore_errors=True)
