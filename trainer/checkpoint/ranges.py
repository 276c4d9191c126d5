"""Reads slices of a safetensors file in an object store, by range requests.

The safetensors library maps a local file. `open_tensors` gives the same interface for a URL.
"""

import functools
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from meshmoe.launch.watchdog import note_progress
from meshmoe.trainer.stores import Location, in_parallel, requesting

if TYPE_CHECKING:
    from upath import UPath

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CACHED_HEADERS = 1024
_MAX_HEADER_BYTES = 10**8  # the library's limit
# Below the least size, a request costs more than the bytes that it avoids.
_MIN_REQUEST_BYTES, _MAX_REQUEST_BYTES = 1 << 18, 1 << 24


def open_tensors(path: Location, checksum: str | None = None) -> Any:
    """Open a safetensors file. It raises a `SafetensorError` or an `OSError`.

    With a `checksum` to identify its content, a remote file's header is fetched only once.
    """
    if isinstance(path, Path):
        return safe_open(path, "pt")
    return _RemoteFile(path) if checksum is None else _open_known(path, checksum)


@functools.lru_cache(_CACHED_HEADERS)
def _open_known(path: "UPath", checksum: str) -> "_RemoteFile":
    return _RemoteFile(path)


def _read(path: "UPath", start: int, size: int) -> bytes:
    with requesting(path):
        data = path.fs.cat_file(path.path, start=start, end=start + size)
    if len(data) != size:
        raise SafetensorError("the file is shorter than its header says")
    note_progress()
    return data


@dataclass(frozen=True)
class _RemoteTensor:
    path: "UPath"
    start: int
    shape: list[int]
    dtype: str

    def get_shape(self) -> list[int]:
        return self.shape

    def get_dtype(self) -> str:
        return self.dtype

    def __getitem__(self, index: Sequence[slice] | EllipsisType) -> Tensor:
        wanted = [range(size) for size in self.shape]
        for dim, span in enumerate(() if index is ... else index):
            wanted[dim] = wanted[dim][span]
        if self.dtype not in _DTYPES:
            raise SafetensorError(f"{self.dtype} is not read from a URL")
        dtype = _DTYPES[self.dtype]
        if not all(wanted):
            return torch.empty(list(map(len, wanted)), dtype=dtype)
        dims = range(len(wanted))
        strides = [dtype.itemsize * math.prod(self.shape[dim + 1 :]) for dim in dims]
        # Each request covers a span of one dimension, and all of the dimensions after it.
        partial = [dim for dim in dims if len(wanted[dim]) < self.shape[dim]]
        long = [dim for dim in dims if len(wanted[dim]) * strides[dim] >= _MIN_REQUEST_BYTES]
        last = min(max(partial, default=0), max(long, default=0))
        fetched = [*wanted[: last + 1], *map(range, self.shape[last + 1 :])]
        values = torch.empty(list(map(len, fetched)), dtype=dtype)
        starts = [
            sum(position * stride for position, stride in zip(corner, strides, strict=False))
            for corner in itertools.product(*wanted[:last], *(one[:1] for one in wanted[last:][:1]))
        ]
        rows = values.view(-1).view(torch.uint8).view(len(starts), -1).numpy()

        def fetch(place: tuple[int, int]) -> None:
            row, offset = place
            block = rows[row, offset : offset + _MAX_REQUEST_BYTES]
            block.data[:] = _read(self.path, self.start + starts[row] + offset, len(block))

        offsets = range(0, rows.shape[1], _MAX_REQUEST_BYTES)
        in_parallel(fetch, itertools.product(range(len(starts)), offsets))
        for dim in dims[last + 1 :]:
            values = values.narrow(dim, wanted[dim].start, len(wanted[dim]))
        return values


class _RemoteFile:
    def __init__(self, path: "UPath") -> None:
        length = int.from_bytes(_read(path, 0, 8), "little")
        if not 0 < length <= _MAX_HEADER_BYTES:
            raise SafetensorError("the header's length is not valid")
        try:
            header = json.loads(_read(path, 8, length))
            self._metadata = header.pop("__metadata__", None)
            self._tensors = {
                name: _RemoteTensor(
                    path, 8 + length + entry["data_offsets"][0], entry["shape"], entry["dtype"]
                )
                for name, entry in header.items()
            }
        except (ValueError, LookupError, TypeError, AttributeError):
            raise SafetensorError("the header is not valid") from None

    def __enter__(self) -> "_RemoteFile":
        return self

    def __exit__(self, *error: object) -> None:
        """Nothing is held open."""

    def keys(self) -> list[str]:
        return sorted(self._tensors)

    def metadata(self) -> dict[str, str] | None:
        return self._metadata

    def get_slice(self, name: str) -> _RemoteTensor:
        if name not in self._tensors:
            raise SafetensorError(f"it has no tensor {name}")
        return self._tensors[name]

    def get_tensor(self, name: str) -> Tensor:
        return self.get_slice(name)[...]
