"""Writes checksummed files, and makes a folder of them appear atomically.

A folder is written under a hidden staging name, flushed to disk, and then renamed. So a crash at
any moment leaves either the complete folder or only a hidden one, which is deleted later.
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
from meshmoe.trainer.errors import UserError

UNFINISHED = ".unfinished-"  # the prefix of staging folders
_BLOCK_BYTES = 1 << 22
_SAFETENSORS_DTYPES = {
    "float32": ("F32", 4),
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
}


class ChecksummedFile:
    """A new file that is hashed as it is written.

    It is open only during each `append`, so thousands can be filled side by side.
    """

    @waiting_for_disk
    def __init__(self, path: Path, start: bytes) -> None:
        self.path, self._size, self._digest = path, 0, hashlib.sha256()
        path.touch(exist_ok=False)
        self.append(memoryview(start))

    @waiting_for_disk
    def append(self, data: memoryview) -> None:
        with self.path.open("ab") as file:
            for start in range(0, len(data), _BLOCK_BYTES):
                block = data[start : start + _BLOCK_BYTES]
                file.write(block)
                self._digest.update(block)
                note_progress()
        self._size += len(data)

    def finish(self) -> FileRecord:
        """Flush the file to disk, and return its entry for the manifest."""
        _fsync(self.path)
        return FileRecord(self._size, self._digest.hexdigest())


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


def write_metadata(
    folder: Path,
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


@contextlib.contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yield a staging folder for one process to fill, and publish it as `target` on success.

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
