"""Writes checksummed files, and makes a folder of them appear atomically.

A folder is written under a hidden staging name, flushed to disk, and then renamed. So a crash at
any moment leaves either the complete folder or only a hidden one, which is deleted later.
`uploads.py` does the same in an object store.
"""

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
from typing import Any

from meshmoe.launch.watchdog import note_progress, waiting_for_disk
from meshmoe.trainer.checkpoint.format import (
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
from meshmoe.trainer.checkpoint.uploads import uploaded_folder
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import Location, os_errors, requesting

UNFINISHED = ".unfinished-"  # the prefix of staging folders
_BLOCK_BYTES = 1 << 22
_UPLOAD_PART_BYTES = 1 << 26  # S3 takes 10,000 parts, so a file may have 670 GB
_SAFETENSORS_DTYPES = {
    "float32": ("F32", 4),
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
}


class ChecksummedFile:
    """A new file that is hashed as it is written.

    A local one is open only during each `append`, so thousands can be filled side by side. One in
    an object store is uploaded a part at a time, and appears when it is finished.
    """

    @waiting_for_disk
    def __init__(self, path: Location, start: bytes) -> None:
        self.path, self._size, self._digest = path, 0, hashlib.sha256()
        self._upload: Any = None
        if isinstance(path, Path):
            path.touch(exist_ok=False)
        else:
            with os_errors(path):
                self._upload = path.fs.open(path.path, "wb", block_size=_UPLOAD_PART_BYTES)
        self.append(memoryview(start))

    @waiting_for_disk
    def append(self, data: memoryview) -> None:
        opened = contextlib.nullcontext(self._upload) if self._upload else self.path.open("ab")
        with os_errors(self.path), opened as file:
            for start in range(0, len(data), _BLOCK_BYTES):
                block = data[start : start + _BLOCK_BYTES]
                file.write(block)
                self._digest.update(block)
                note_progress()
        self._size += len(data)

    def finish(self) -> FileRecord:
        """Flush the file to disk, and return its entry for the manifest."""
        if isinstance(self.path, Path):
            _fsync(self.path)
        else:
            with requesting(self.path):
                self._upload.close()
        return FileRecord(self._size, self._digest.hexdigest())

    def __del__(self) -> None:
        # When it is collected, fsspec would close an abandoned upload, and so publish half a file.
        if getattr(self, "_upload", None):
            self._upload.closed = True


def safetensors_header(
    shapes: Mapping[str, Sequence[int]],
    metadata: Mapping[str, str],
    dtypes: Mapping[str, str] | None = None,
) -> bytes:
    """Return the header of a safetensors file whose tensors follow in this order, by default fp32.

    The safetensors library needs all tensors in memory at once, and we write them one at a time.
    """
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, shape in shapes.items():
        code, itemsize = _SAFETENSORS_DTYPES[dtypes[name] if dtypes else "float32"]
        start, end = end, end + itemsize * math.prod(shape)
        entries[name] = {"dtype": code, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # aligns the data
    return len(text).to_bytes(8, "little") + text


def chunks_header(
    shapes: Mapping[str, Sequence[int]], offsets: Mapping[str, Sequence[int]]
) -> bytes:
    """Return the header of a checkpoint's tensor file, with each chunk's global offsets.

    With those, torch's HuggingFaceStorageReader can read the folder too.
    """
    sharding_info = {name: {"saved_offsets": offsets[name]} for name in shapes}
    return safetensors_header(shapes, {"DCP_SHARDING_INFO": json.dumps(sharding_info)})


def write_metadata(
    folder: Location,
    kind: Kind,
    tensor_files: Mapping[str, FileRecord],
    state: RunState,
    tensors: Mapping[str, TensorRecord],
    assets: Mapping[str, bytes],
) -> None:
    """Complete a folder whose tensor files are finished: add the assets, JSON and manifest."""
    contents = {**assets, STATE: to_json(state), TENSORS: to_json(tensors, indent=None)}
    records = {
        name: ChecksummedFile(folder / name, content).finish() for name, content in contents.items()
    }
    manifest = Manifest(state.format, kind, records | dict(tensor_files))
    ChecksummedFile(folder / MANIFEST, to_json(manifest)).finish()
    if isinstance(folder, Path):
        _fsync(folder)


def staging_path(parent: Path, token: str | None = None) -> Path:
    """Return a hidden path in `parent`, named by `token` or at random."""
    return parent / f"{UNFINISHED}{token or secrets.token_hex(6)}"


@waiting_for_disk
def publish(staging: Path, target: Path) -> None:
    """Rename a finished staging folder to `target`, durably."""
    staging.rename(target)
    for folder in (target.parent, target.parent.parent):  # the parent may be new as well
        with contextlib.suppress(PermissionError):
            _fsync(folder)


def atomic_folder(target: Location) -> contextlib.AbstractContextManager[Location]:
    """Yield a folder for one process to fill, which becomes `target` only on success."""
    return _staged_folder(target) if isinstance(target, Path) else uploaded_folder(target)


@contextlib.contextmanager
def _staged_folder(target: Path) -> Iterator[Path]:
    """Yield a staging folder, and publish it as `target` on success.

    The staging folder is locked while it is in use, so an unlocked one was left by a command that
    was killed, and is deleted first. Locks may not reach across hosts, so another host's folder
    is deleted only if it was for the same target.
    """
    target = target.resolve()
    host, name = _short_hash(socket.gethostname()), _short_hash(target.name)
    staging = staging_path(target.parent, f"{host}.{name}.{secrets.token_hex(4)}")
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} already exists. Choose another, or delete it.")
        for pattern in (f"{host}.*.*", f"*.{name}.*"):
            for leftover in target.parent.glob(UNFINISHED + pattern):
                with contextlib.suppress(OSError), _try_lock(leftover) as abandoned:
                    # An empty one may have just been made, and be about to be locked.
                    if abandoned and any(leftover.iterdir()):
                        shutil.rmtree(leftover)
        staging.mkdir(parents=True)
        with _try_lock(staging):
            yield staging
            publish(staging, target)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@waiting_for_disk
def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot flush a folder.
        if error.errno != errno.EINVAL or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _try_lock(folder: Path) -> Iterator[bool]:
    """Yield whether this process got the folder's lock, which the kernel frees if it dies."""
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


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]
