"""Reads slices of the tensors in a model's safetensors files, and dequantises block-scaled FP8.

FP8 is stored as in DeepSeek-V3: beside a matrix `NAME` lies `NAME_scale_inv`, with one multiplier
for each block of the matrix.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from meshmoe.trainer.errors import UserError

# The safetensors dtypes that are read as they are, each with the dtype that an export gives it.
FLOAT_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float32"}
_FP8_DTYPES = "F8_E4M3", "F8_E5M2"
_SCALE = "_scale_inv"


class StoredTensor(NamedTuple):
    """A tensor's entry in the header of a safetensors file."""

    file: Path
    shape: tuple[int, ...]
    dtype: str


class TensorFiles:
    """The tensors in a set of safetensors files. Only the last file used is kept mapped.

    `fp8_block` is the number of rows and columns that share a scale. `tensors` lists all but the
    scales.
    """

    def __init__(self, paths: Sequence[Path], fp8_block: Sequence[int] | None) -> None:
        self._fp8_block = fp8_block
        self._mapped: tuple[Path, Any] | None = None
        found: dict[str, StoredTensor] = {}
        for path in paths:
            with self._open(path) as file:
                for name in file.keys():  # noqa: SIM118 (the file is not a mapping)
                    if name in found:
                        raise UserError(f"{name} is in both {found[name].file} and {path.name}.")
                    header = file.get_slice(name)
                    found[name] = StoredTensor(path, tuple(header.get_shape()), header.get_dtype())
        quantized = [name for name, stored in found.items() if stored.dtype in _FP8_DTYPES]
        self._scales = {name: found.pop(name + _SCALE, None) for name in quantized}
        self.tensors = found

    def why_unreadable(self, name: str) -> str | None:
        """Return the reason that a tensor cannot be read as floats, or None if it can."""
        stored = self.tensors[name]
        if stored.dtype in FLOAT_DTYPES:
            return None
        if name not in self._scales:
            return f"{name} holds {stored.dtype}, not floats"
        if (scale := self._scales[name]) is None or self._fp8_block is None:
            return f"{name} is FP8, and has no {name}{_SCALE} or no weight_block_size"
        sizes = zip(stored.shape[-2:], self._fp8_block, strict=False)
        expected = [*stored.shape[:-2], *(math.ceil(size / block) for size, block in sizes)]
        if list(scale.shape) != expected:
            return f"{name}{_SCALE} has the shape {list(scale.shape)}, and should have {expected}"
        return None

    def read(self, name: str, index: Sequence[slice]) -> Tensor:
        """Return a slice of a tensor, in its stored dtype, or in fp32 if that is FP8."""
        values = self._read_stored(self.tensors[name].file, name, index)
        if (scale := self._scales.get(name)) is None or self._fp8_block is None:
            return values
        scales = self._read_stored(scale.file, name + _SCALE, index[:-2]).float()
        # The slice need not start at a block's edge, so look up the block of each row and column.
        for dim, span, block in zip((-2, -1), index[-2:], self._fp8_block, strict=True):
            scales = scales.index_select(dim, torch.arange(span.start, span.stop) // block)
        return scales.mul_(values.float())

    def close(self) -> None:
        """Unmap the open file, which releases the pages that were read. Reading reopens it."""
        self._mapped = None

    def _read_stored(self, path: Path, name: str, index: Sequence[slice]) -> Tensor:
        with self._open(path) as file:
            return file.get_slice(name)[tuple(index) or slice(None)]

    @contextlib.contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            if self._mapped is None or self._mapped[0] != path:
                self._mapped = path, safe_open(path, "pt")
            yield self._mapped[1]
        except FileNotFoundError:
            raise UserError(f"{path} is missing, and the model's index lists it.") from None
        except (SafetensorError, OSError) as error:
            raise UserError(
                f"{path} is truncated, or is not a safetensors file ({error}). Fetch it again. "
                "In a git clone, run `git lfs pull`."
            ) from None
