"""Opens a checkpoint's folder, and says whether it is whole. Only JSON is parsed."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from meshmoe.launch.watchdog import note_progress, waiting_for_disk
from meshmoe.trainer.checkpoint.format import (
    FORMAT,
    MANIFEST,
    MODEL,
    STATE,
    TENSORS,
    FileRecord,
    Manifest,
    RunState,
    TensorRecord,
)
from meshmoe.trainer.errors import UserError

_BLOCK_BYTES = 1 << 22
_MOST_FAULTS_SHOWN = 5


class Damaged(UserError):
    """The files are not what was written. An older checkpoint may serve."""


def require_whole(folder: Path, faults: list[str]) -> None:
    if faults:
        hidden = len(faults) - _MOST_FAULTS_SHOWN
        shown = faults[:_MOST_FAULTS_SHOWN] + [f"and {hidden} more"] * (hidden > 0)
        raise Damaged(f"{folder} is damaged: {'; '.join(shown)}.")


def _unreadable(path: Path, error: OSError) -> str:
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return f"{path.name} is missing"
    # It may pass, as on a network file system, so it is no reason to roll a run back.
    raise UserError(
        f"{path} cannot be read: {error.strerror}. Try again, or move that checkpoint away to use "
        "an older one."
    ) from None


@waiting_for_disk
def _fault(path: Path, record: FileRecord, *, checksum: bool) -> str | None:
    try:
        if (size := path.stat().st_size) != record.bytes:
            return f"{path.name} has {size:,} bytes, and {record.bytes:,} were written"
        if not checksum:
            return None
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
                note_progress()
    except OSError as error:
        return _unreadable(path, error)
    return None if digest.hexdigest() == record.sha256 else f"{path.name} fails its checksum"


@waiting_for_disk
def read_json(folder: Path, name: str, kind: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(json.loads((folder / name).read_bytes()))
    except OSError as error:
        fault = _unreadable(folder / name, error)
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"{name} is malformed at '{'.'.join(map(str, first['loc']))}' ({first['msg']})"
    except (ValueError, RecursionError):
        fault = f"{name} is not JSON"
    raise Damaged(f"{folder} is damaged: {fault}.")


def _is_a_flipped_bit(folder: Path, version: int) -> bool:
    """Nothing vouches for the manifest, but the state repeats its format."""
    with contextlib.suppress(Damaged):
        repeated = read_json(folder, STATE, dict[str, Any]).get("format")
        return repeated == FORMAT and (version ^ FORMAT).bit_count() == 1
    return False


def read_manifest(folder: Path) -> Manifest:
    version = read_json(folder, MANIFEST, dict[str, Any]).get("format")
    if isinstance(version, int) and version > FORMAT and not _is_a_flipped_bit(folder, version):
        raise UserError(
            f"{folder / MANIFEST} says checkpoint format {version}, and this meshmoe reads up to "
            f"format {FORMAT}. Upgrade meshmoe."
        )
    require_whole(folder, [] if version == FORMAT else [f"{MANIFEST} gives no known format"])
    return read_json(folder, MANIFEST, Manifest)


def find_faults(
    folder: Path, manifest: Manifest, names: Iterable[str], *, checksums: bool
) -> list[str]:
    def look(name: str) -> str | None:
        if name not in manifest.files:
            return f"{MANIFEST} does not list {name}"
        return _fault(folder / name, manifest.files[name], checksum=checksums)

    with ThreadPoolExecutor(8) as pool:
        return [fault for fault in pool.map(look, names) if fault]


@dataclass(frozen=True)
class Checkpoint:
    """Its JSON files are checked, and its tensor files only for their sizes."""

    folder: Path
    manifest: Manifest
    state: RunState
    tensors: dict[str, TensorRecord]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        manifest = read_manifest(folder)
        require_whole(folder, find_faults(folder, manifest, [STATE, TENSORS], checksums=True))
        tensors = read_json(folder, TENSORS, dict[str, TensorRecord])
        used = {chunk.file for record in tensors.values() for chunk in record.chunks}
        names = sorted({*used, *manifest.files})
        require_whole(folder, find_faults(folder, manifest, names, checksums=False))
        return cls(folder, manifest, read_json(folder, STATE, RunState), tensors)

    @property
    def tensor_files(self) -> list[str]:
        """With the carried files: all that `open` has not checksummed."""
        return sorted(set(self.manifest.files) - {STATE, TENSORS})

    @property
    def files(self) -> dict[str, bytes]:
        """What it carries for an export: the tokenizer, and the record of a pretrained model."""
        names = (name for name in self.tensor_files if not name.endswith(".safetensors"))
        return {name: (self.folder / name).read_bytes() for name in names}

    @property
    def model_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            name.removeprefix(MODEL): record.shape
            for name, record in self.tensors.items()
            if name.startswith(MODEL)
        }

    def faults(self, names: Iterable[str]) -> list[str]:
        return find_faults(self.folder, self.manifest, names, checksums=True)

    def require_checksums(self) -> None:
        require_whole(self.folder, self.faults(self.tensor_files))
