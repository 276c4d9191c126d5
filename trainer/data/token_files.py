"""Opens ids that are on disk: a prepared corpus, `.npy`, Megatron's pairs and flat `.bin` files."""

import glob
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from meshmoe.trainer.data.arrays import OnDisk
from meshmoe.trainer.data.prepared import MANIFEST, is_prepared, open_prepared
from meshmoe.trainer.data.splits import glob_root, held_out
from meshmoe.trainer.data.tokens import Part, Tokens
from meshmoe.trainer.errors import UserError, listed

_SUFFIXES = ".npy", ".bin", ".idx"
_REMEDY = (
    "data=tokens reads a folder from `meshmoe prepare`, a 1-D integer .npy, or .bin files; for "
    "text, use data=text."
)

# Megatron's index: a mark, a version, a type, and the counts of sequences and of document entries.
_INDEX_HEAD = struct.Struct("<9sQBQQ")
_INDEX_MARK = b"MMIDIDX\0\0"
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# llm.c and modded-nanogpt put 256 int32s first: a mark, a version and the count.
_HEADED_TYPES, _HEAD_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024
_SNIFFED_BYTES = 1 << 16


def holds_tokens(path: Path) -> bool:
    if path.is_dir():
        return is_prepared(path) or bool(_matches(path))
    return path.suffix.lower() in _SUFFIXES or (not path.exists() and bool(_matches(path)))


def _matches(path: Path) -> list[Path]:
    """The token files of a folder, of a Megatron prefix, or of a glob."""
    if path.is_dir():
        found = [file for file in path.iterdir() if not file.name.startswith(".")]
    elif (pair := Path(f"{path}.bin")).exists():
        found = [pair]
    else:
        found = list(map(Path, glob.glob(str(path))))  # noqa: PTH207 (Path's takes no absolute one)
    kept = (file for file in found if file.suffix.lower() in _SUFFIXES)
    return sorted({file.with_suffix(".bin") if file.suffix == ".idx" else file for file in kept})


def token_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else _matches(path)


def open_token_files(key: str, path: Path, *, for_training: bool) -> Tokens:
    try:
        if path.is_dir() and is_prepared(path):
            return open_prepared(key, path)
        if path.name == MANIFEST and is_prepared(path.parent):
            return open_prepared(key, path.parent)
        files = token_files(path)
        if not files and path.exists():
            raise UserError(f"{key}: cannot read {path}: it holds no token files. {_REMEDY}")
        if not files:
            raise UserError(f"{key}: {path.absolute()} does not exist. Check the path.")
        root = glob_root(path) if for_training else None
        if apart := [file.name for file in held_out(key, files, root)] if root else []:
            raise UserError(
                f"{key}: {path} takes in {listed(apart[:3])}, which is not for training. Give the "
                "training file, or a glob such as '*train*.bin', and the other as eval.sets.val."
            )
        tokens = Tokens(f"{key}: {path}", [_open_file(key, file) for file in files])
    except OSError as error:
        raise UserError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None
    if not len(tokens):
        raise UserError(f"{key}: {path} is empty. {_REMEDY}")
    return tokens


def _open_file(key: str, path: Path) -> Part:
    if path.suffix.lower() not in (".bin", ".idx"):
        return _npy(key, path)
    if (index := path.with_suffix(".idx")).exists():
        return _megatron(key, index.absolute(), path.with_suffix(".bin").absolute())
    return _flat(key, path.absolute())


def _npy(key: str, path: Path) -> Part:
    if not path.stat().st_size:
        raise UserError(f"{key}: {path} is empty. {_REMEDY}")
    try:
        ids = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError):
        raise UserError(f"{key}: {path} is not a whole .npy file. {_REMEDY}") from None
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise UserError(f"{key}: {path} holds {ids.dtype} of shape {ids.shape}. {_REMEDY}")
    return Part(OnDisk.unchanging(path.absolute(), ids.dtype.str, len(ids), ids.offset))


def _flat(key: str, path: Path) -> Part:
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_SNIFFED_BYTES)
    mark, _, count = struct.unpack("<III", head[:12].ljust(12))
    if dtype := _HEADED_TYPES.get(mark):
        _require_size(key, path, _HEAD_BYTES + count * np.dtype(dtype).itemsize, "its header")
        return Part(OnDisk.unchanging(path, dtype, count, _HEAD_BYTES))
    if head.startswith((b"PK\x03\x04", b"\x93NUMPY")):
        raise UserError(f"{key}: {path} was saved by torch or numpy.save, and is not flat ids.")
    if _are_single_bytes(head):
        raise UserError(
            f"{key}: {path} seems to hold 8-bit ids or text, and a flat file's ids have 16 bits or "
            'more. Save it with its type: np.save("ids.npy", np.fromfile(FILE, DTYPE)).'
        )
    # Read as 16 bits, ids of 32 would have a tiny number in every second place, and only there.
    low, high = np.frombuffer(head[: len(head) // 4 * 4], "<u2").reshape(-1, 2).T
    wide = low.any() and (not high.any() or high.max() < 16 <= np.median(low))
    dtype = "<u4" if wide else "<u2"
    if low.any() and len(low) > 2 and not (low[1::2].any() or high[1::2].any()):
        dtype = "<i8"
    count, rest = divmod(size, np.dtype(dtype).itemsize)
    if rest:
        raise UserError(f"{key}: {path} is cut short: {size:,} bytes are no whole number of ids.")
    return Part(OnDisk.unchanging(path, dtype, count))


def _are_single_bytes(head: bytes) -> bool:
    """Return whether even and odd bytes follow one distribution, and that is not uniform.

    The low and the high byte of wider ids differ in theirs, unless both are uniform.
    """
    pairs = np.frombuffer(head[: len(head) // 2 * 2], np.uint8).reshape(-1, 2)
    pairs = pairs[pairs.any(1)]  # not padding, nor the upper half of a wide id
    if (count := len(pairs)) < 128:
        return False
    even, odd = (np.bincount(side, minlength=256) for side in pairs.T)
    # The chances that two bytes are equal: from the same side, and from different sides.
    within = (even @ (even - 1) + odd @ (odd - 1)) / (2 * count * (count - 1))
    across = even @ odd / count**2
    return bool(across > 0.9 * within and across > 1.2 / 256)


@dataclass(frozen=True)
class _DocumentStarts:
    sequences: OnDisk  # each document's first
    pointers: OnDisk  # in bytes, by sequence
    width: int

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, key: Any) -> Any:
        # Empty documents at the end point past the last sequence.
        return self.pointers[np.minimum(self.sequences[key], len(self.pointers) - 1)] // self.width


def _megatron(key: str, index: Path, data: Path) -> Part:
    with index.open("rb") as file:
        head = file.read(_INDEX_HEAD.size).ljust(_INDEX_HEAD.size)
    mark, version, code, sequences, entries = _INDEX_HEAD.unpack(head)
    if (mark, version) != (_INDEX_MARK, 1):
        raise UserError(f"{key}: {index} is not a memory-mapped Megatron index of version 1.")
    if (dtype := _INDEX_TYPES.get(code)) is None:
        raise UserError(f"{key}: {index} has the type code {code}, which is not that of ids.")
    width, first = np.dtype(dtype).itemsize, _INDEX_HEAD.size
    if index.stat().st_size < first + 12 * sequences + 8 * entries:
        raise UserError(f"{key}: {index} is cut short. Restore it.")
    lengths = OnDisk.unchanging(index, "<i4", sequences, first)
    pointers = OnDisk.unchanging(index, "<i8", sequences, first + 4 * sequences)
    count = int(pointers[-1]) // width + int(lengths[-1]) if sequences else 0
    _require_size(key, data, count * width, index.name)
    documents = OnDisk.unchanging(index, "<i8", max(0, entries - 1), first + 12 * sequences)
    starts = _DocumentStarts(documents, pointers, width) if len(documents) else None
    return Part(OnDisk.unchanging(data, dtype, count), starts)


def _require_size(key: str, path: Path, size: int, witness: str) -> None:
    if (found := path.stat().st_size) != size:
        raise UserError(f"{key}: {path} has {found:,} bytes, and {witness} says {size:,}.")
