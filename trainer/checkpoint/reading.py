"""Opens a checkpoint's folder and verifies its files. It parses only JSON, and needs no torch.

There are two kinds of failure. `Damaged` means that the files are not what was written, so a run
may fall back to an older checkpoint. Any other `UserError`, such as for an I/O error or a newer
format, says nothing against the checkpoint, and must stop the run instead of rolling it back.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from meshmoe.launch.watchdog import note_progress, waiting_for_disk
from meshmoe.trainer.checkpoint.format import (
    BASE,
    FORMAT,
    MANIFEST,
    MODEL,
    STATE,
    TEACHER,
    TENSORS,
    FileRecord,
    Manifest,
    Pinned,
    RunState,
    TensorRecord,
)
from meshmoe.trainer.errors import Unreadable, UserError
from meshmoe.trainer.stores import Location, in_parallel, os_errors, requesting

_BLOCK_BYTES = 1 << 22
_REQUEST_BYTES = 1 << 25
_MAX_PROBLEMS_SHOWN = 5
_KNOWN_FORMATS = range(1, FORMAT + 1)


class Damaged(UserError):
    """A checkpoint's files are not what was written."""


@dataclass(frozen=True)
class Checkpoint:
    """The metadata of a checkpoint on disk. `storage.py` reads its tensors."""

    folder: Location
    manifest: Manifest
    state: RunState
    tensors: dict[str, TensorRecord]

    @classmethod
    def open(cls, folder: Location) -> "Checkpoint":
        """Read and checksum the JSON files, and check only the sizes of the other files."""
        manifest = _read_manifest(folder)
        raise_if_damaged(folder, _check_files(folder, manifest, [STATE, TENSORS], checksums=True))
        tensors = read_json(folder, TENSORS, dict[str, TensorRecord])
        referenced = {chunk.file for record in tensors.values() for chunk in record.chunks}
        names = sorted({*referenced, *manifest.files})
        raise_if_damaged(folder, _check_files(folder, manifest, names, checksums=False))
        return cls(folder, manifest, read_json(folder, STATE, RunState), tensors)

    @property
    def payload_files(self) -> list[str]:
        """The names of the tensor files and the assets, which `open` does not checksum."""
        return sorted(set(self.manifest.files) - {STATE, TENSORS})

    def shapes(self, prefix: str = MODEL) -> dict[str, tuple[int, ...]]:
        """Return the global shape of each tensor under a prefix, by its name in the model."""
        return {
            name.removeprefix(prefix): record.shape
            for name, record in self.tensors.items()
            if name.startswith(prefix)
        }

    @property
    def has_adapters(self) -> bool:
        """Whether it holds LoRA adapters, and only a reference to the other weights."""
        return BASE in self.manifest.files

    def read_assets(self) -> dict[str, bytes]:
        """Return the files carried for an export: the tokenizer and a pretrained model's record."""
        names = (name for name in self.payload_files if not name.endswith(".safetensors"))
        with requesting(self.folder):
            return {name: (self.folder / name).read_bytes() for name in names}

    def files_to_check(self, rank: int, world_size: int) -> list[str]:
        """Return the payload files that a rank checksums: in the same layout, those it wrote."""

        def writer(index: int, name: str) -> int:
            match = re.match(r"rank-(\d+)", name)
            return int(match[1]) if match else index

        files = enumerate(self.payload_files)
        return [name for index, name in files if writer(index, name) % world_size == rank]

    def find_damage(self, names: Iterable[str]) -> list[str]:
        """Checksum these files, and describe each that fails."""
        return _check_files(self.folder, self.manifest, names, checksums=True)

    def require_checksums(self) -> None:
        """Checksum every file that `open` did not, and raise `Damaged` if any fails."""
        raise_if_damaged(self.folder, self.find_damage(self.payload_files))


def read_teacher(checkpoint: Location | None) -> Pinned | None:
    """Return the teacher that a checkpoint was distilled from, if any."""
    if checkpoint is None or not (checkpoint / TEACHER).exists():
        return None
    return read_json(checkpoint, TEACHER, Pinned)


def raise_if_damaged(folder: Location, problems: list[str]) -> None:
    """Raise `Damaged` with the first few of the `problems`, if there are any."""
    if not problems:
        return
    shown = problems[:_MAX_PROBLEMS_SHOWN]
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown)} more")
    raise Damaged(f"{folder} is damaged: {'; '.join(shown)}.")


@waiting_for_disk
def read_json(folder: Location, name: str, schema: Any) -> Any:
    """Parse one of a checkpoint's JSON files as the type `schema`, or raise `Damaged`."""
    try:
        with os_errors(folder / name):
            content = (folder / name).read_bytes()
        return TypeAdapter(schema).validate_python(json.loads(content))
    except OSError as error:
        problem = _missing_or_raise(folder / name, error)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{name} is malformed at '{'.'.join(map(str, first['loc']))}' ({first['msg']})"
    except (ValueError, RecursionError):
        problem = f"{name} is not JSON"
    raise Damaged(f"{folder} is damaged: {problem}.")


def _read_manifest(folder: Location) -> Manifest:
    version = read_json(folder, MANIFEST, dict[str, Any]).get("format")
    if isinstance(version, int) and version > FORMAT and not _is_flipped_bit(folder, version):
        raise UserError(
            f"{folder / MANIFEST} says checkpoint format {version}, and this meshmoe reads up to "
            f"format {FORMAT}. Upgrade meshmoe."
        )
    if version not in _KNOWN_FORMATS:
        raise_if_damaged(folder, [f"{MANIFEST} gives no known format"])
    return read_json(folder, MANIFEST, Manifest)


def _is_flipped_bit(folder: Location, version: int) -> bool:
    """Tell corruption from a newer format: the manifest has no checksum, but state.json agrees."""
    try:
        repeated = read_json(folder, STATE, dict[str, Any]).get("format")
    except Damaged:
        return False
    return repeated in _KNOWN_FORMATS and (version ^ repeated).bit_count() == 1


def _check_files(
    folder: Location, manifest: Manifest, names: Iterable[str], *, checksums: bool
) -> list[str]:
    def check(name: str) -> str | None:
        if name not in manifest.files:
            return f"{MANIFEST} does not list {name}"
        return _check_file(folder / name, manifest.files[name], checksum=checksums)

    return [problem for problem in in_parallel(check, names) if problem]


@waiting_for_disk
def _check_file(path: Location, record: FileRecord, *, checksum: bool) -> str | None:
    try:
        with os_errors(path):
            size = path.stat().st_size
        if size != record.bytes:
            return f"{path.name} has {size:,} bytes, and {record.bytes:,} were written"
        if not checksum:
            return None
        return None if sha256(path) == record.sha256 else f"{path.name} fails its checksum"
    except OSError as error:
        return _missing_or_raise(path, error)


@waiting_for_disk
def sha256(path: Location) -> str:
    """Return a file's checksum, in hex."""
    digest = hashlib.sha256()
    options: Any = {} if isinstance(path, Path) else {"block_size": _REQUEST_BYTES}
    with os_errors(path), path.open("rb", **options) as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
            note_progress()
    return digest.hexdigest()


def _missing_or_raise(path: Location, error: OSError) -> str:
    """Describe a missing file as damage. Other I/O errors may be transient, as on NFS, so raise."""
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return f"{path.name} is missing"
    raise Unreadable(
        f"{path} cannot be read: {error.strerror}. Try again, or move that checkpoint away to use "
        "an older one."
    ) from None
