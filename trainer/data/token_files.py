"""Opens token ids that are already on disk, in our format or another tool's.

It reads a prepared corpus, a `.npy` file, Megatron's indexed dataset (`.bin` with `.idx`), and flat
`.bin` files as nanoGPT and llm.c write them. A flat file with no header does not state its dtype,
so that is inferred from its first bytes.
"""

import functools
import glob
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from meshmoe.trainer.data import background
from meshmoe.trainer.data.arrays import DiskArray
from meshmoe.trainer.data.prepared import MANIFEST, is_prepared, open_prepared
from meshmoe.trainer.data.remote import DataPath, RemotePath, require_exists
from meshmoe.trainer.data.splits import glob_root, held_out_files
from meshmoe.trainer.data.tokens import Part, Tokens
from meshmoe.trainer.errors import UserError, listed

_SUFFIXES = ".npy", ".bin", ".idx"
_REMEDY = (
    "data=tokens reads a folder from `meshmoe prepare`, a 1-D integer .npy, or .bin files; for "
    "text, use data=text."
)

# Megatron's index starts with a magic string, a version, a dtype code, and the numbers of sequences
# and of document entries.
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# llm.c and modded-nanogpt write 256 int32s first: a magic number, a version and the token count.
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_HEADER_BYTES = 1024
_INSPECTED_BYTES = 1 << 16
# By version. The third differs from the second only in how it encodes the names of fields.
_NPY_HEADERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
    (3, 0): np.lib.format.read_array_header_2_0,
}


def holds_tokens(path: DataPath) -> bool:
    """Return whether a path, prefix or glob names token files rather than text."""
    if path.is_dir():
        return is_prepared(path) or bool(_matches(path))
    return path.suffix.lower() in _SUFFIXES or (not path.exists() and bool(_matches(path)))


def _matches(path: DataPath) -> list[DataPath]:
    """Return the token files of a folder, a Megatron prefix or a glob, in order."""
    found: Iterable[DataPath]
    if path.is_dir():
        found = [file for file in path.iterdir() if not file.name.startswith(".")]
    elif (pair := path.parent / f"{path.name}.bin").exists():
        found = [pair]
    elif isinstance(path, RemotePath):
        found = path.expand()
    else:
        found = list(map(Path, glob.glob(str(path))))  # noqa: PTH207 (Path.glob is relative)
    kept = (file for file in found if file.suffix.lower() in _SUFFIXES)
    return sorted({file.with_suffix(".bin") if file.suffix == ".idx" else file for file in kept})


def token_files(path: DataPath) -> list[DataPath]:
    """Return the files that a path, prefix or glob names."""
    return [path] if path.is_file() else _matches(path)


def open_token_files(key: str, path: DataPath, *, for_training: bool) -> Tokens:
    """Open token files as one source. For training, evaluation splits among them are refused."""
    try:
        if path.is_dir() and is_prepared(path):
            return open_prepared(key, path)
        if path.name == MANIFEST and is_prepared(path.parent):
            return open_prepared(key, path.parent)
        files = token_files(path)
        if not files:
            require_exists(key, path)
            raise UserError(f"{key}: cannot read {path}: it holds no token files. {_REMEDY}")
        root = glob_root(path) if for_training else None
        splits = [file.name for file in held_out_files(key, files, root)] if root else []
        if splits:
            raise UserError(
                f"{key}: {path} includes {listed(splits[:3])}, which is not for training. Give the "
                "training file, or a glob such as '*train*.bin', and the other as eval.sets.val."
            )
        each = background.map_concurrently if isinstance(path, RemotePath) else map
        tokens = Tokens(f"{key}: {path}", list(each(functools.partial(_open_file, key), files)))
    except OSError as error:
        raise UserError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None
    if not len(tokens):
        raise UserError(f"{key}: {path} is empty. {_REMEDY}")
    return tokens


def _open_file(key: str, path: DataPath) -> Part:
    if path.suffix.lower() not in (".bin", ".idx"):
        return _open_npy(key, path)
    if (index := path.with_suffix(".idx")).exists():
        return _open_megatron(key, index.absolute(), path.with_suffix(".bin").absolute())
    return _open_flat(key, path.absolute())


def _open_npy(key: str, path: DataPath) -> Part:
    if not path.stat().st_size:
        raise UserError(f"{key}: {path} is empty. {_REMEDY}")
    try:
        with path.open("rb") as file:
            shape, _, dtype = _NPY_HEADERS[np.lib.format.read_magic(file)](file)
            offset = file.tell()
        if path.stat().st_size < offset + math.prod(shape) * dtype.itemsize:
            raise EOFError
    except (ValueError, EOFError, KeyError):
        raise UserError(f"{key}: {path} is not a complete .npy file. {_REMEDY}") from None
    if len(shape) != 1 or dtype.kind not in "iu":
        raise UserError(f"{key}: {path} holds {dtype} of shape {shape}. {_REMEDY}")
    return Part(DiskArray.stamped(path.absolute(), dtype.str, shape[0], offset))


def _open_flat(key: str, path: DataPath) -> Part:
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_INSPECTED_BYTES)
    magic, _, count = struct.unpack("<III", head[:12].ljust(12))
    if dtype := _LLMC_DTYPES.get(magic):
        _require_size(
            key, path, _LLMC_HEADER_BYTES + count * np.dtype(dtype).itemsize, "its header"
        )
        return Part(DiskArray.stamped(path, dtype, count, _LLMC_HEADER_BYTES))
    if head.startswith((b"PK\x03\x04", b"\x93NUMPY")):
        raise UserError(f"{key}: {path} was saved by torch or numpy.save, and is not flat ids.")
    if _are_single_bytes(head):
        raise UserError(
            f"{key}: {path} seems to hold 8-bit ids or text, and a flat file's ids have 16 bits or "
            'more. Save it with its type: np.save("ids.npy", np.fromfile(FILE, DTYPE)).'
        )
    dtype = _infer_dtype(head)
    count, rest = divmod(size, np.dtype(dtype).itemsize)
    if rest:
        raise UserError(f"{key}: {path} is cut short: {size:,} bytes end inside an id.")
    return Part(DiskArray.stamped(path, dtype, count))


def _infer_dtype(head: bytes) -> str:
    """Infer the dtype of ids from their upper bits, which are almost all zero in a wider type."""
    low, high = np.frombuffer(head[: len(head) // 4 * 4], "<u2").reshape(-1, 2).T
    if not low.any():
        return "<u2"
    if len(low) > 2 and not (low[1::2].any() or high[1::2].any()):
        return "<i8"
    if not high.any() or high.max() < 16 <= np.median(low):
        return "<u4"
    return "<u2"


def _are_single_bytes(head: bytes) -> bool:
    """Return whether the bytes look like 8-bit ids or text.

    Their even and odd bytes then follow the same distribution, and it is not uniform. The low and
    high bytes of 16-bit ids have different distributions, unless both are uniform.
    """
    pairs = np.frombuffer(head[: len(head) // 2 * 2], np.uint8).reshape(-1, 2)
    pairs = pairs[pairs.any(1)]  # drops padding, and the upper half of a 32-bit id
    count = len(pairs)
    if count < 128:
        return False
    even, odd = (np.bincount(side, minlength=256) for side in pairs.T)
    # The probability that two bytes are equal, if of the same parity and if of different ones.
    within = (even @ (even - 1) + odd @ (odd - 1)) / (2 * count * (count - 1))
    across = even @ odd / count**2
    return bool(across > 0.9 * within and across > 1.2 / 256)


@dataclass(frozen=True)
class _DocumentStarts:
    """The token offset of each document in a Megatron index, looked up on demand."""

    sequences: DiskArray  # the index of each document's first sequence
    pointers: DiskArray  # each sequence's offset in bytes
    itemsize: int

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, key: Any) -> Any:
        # Empty documents at the end point past the last sequence.
        sequences = np.minimum(self.sequences[key], len(self.pointers) - 1)
        return self.pointers[sequences] // self.itemsize


def _open_megatron(key: str, index: DataPath, data: DataPath) -> Part:
    """Open Megatron's indexed dataset. The index holds lengths, pointers and then documents."""
    with index.open("rb") as file:
        head = file.read(_INDEX_HEADER.size).ljust(_INDEX_HEADER.size)
    magic, version, code, sequences, entries = _INDEX_HEADER.unpack(head)
    if (magic, version) != (_INDEX_MAGIC, 1):
        raise UserError(f"{key}: {index} is not a memory-mapped Megatron index of version 1.")
    if (dtype := _INDEX_DTYPES.get(code)) is None:
        raise UserError(f"{key}: {index} has the type code {code}, which is not that of ids.")
    itemsize, first = np.dtype(dtype).itemsize, _INDEX_HEADER.size
    if index.stat().st_size < first + 12 * sequences + 8 * entries:
        raise UserError(f"{key}: {index} is cut short. Restore it.")
    lengths = DiskArray.stamped(index, "<i4", sequences, first)
    pointers = DiskArray.stamped(index, "<i8", sequences, first + 4 * sequences)
    count = int(pointers[-1]) // itemsize + int(lengths[-1]) if sequences else 0
    _require_size(key, data, count * itemsize, index.name)
    documents = DiskArray.stamped(index, "<i8", max(0, entries - 1), first + 12 * sequences)
    starts = _DocumentStarts(documents, pointers, itemsize) if len(documents) else None
    return Part(DiskArray.stamped(data, dtype, count), starts)


def _require_size(key: str, path: DataPath, size: int, stated_by: str) -> None:
    if (found := path.stat().st_size) != size:
        raise UserError(f"{key}: {path} has {found:,} bytes, and {stated_by} says {size:,}.")
