"""Reads slices of the tensors in a model's safetensors files, and dequantises FP8 and MXFP4.

FP8 is stored as in DeepSeek-V3: beside a matrix `NAME` lies `NAME_scale_inv`, with one multiplier
for each block of the matrix.

MXFP4 (Rouhani et al., 2023) is stored as in gpt-oss. In place of `NAME` [E, in, out] there are
`NAME_blocks` [E, out, in / 32, 16], with two 4-bit floats in a byte, and `NAME_scales`
[E, out, in / 32], with the biased exponent that each 32 of them share.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from meshmoe.trainer.checkpoint.ranges import open_tensors
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import Location, is_url

# The safetensors dtypes that are read as they are, each with the dtype that an export gives it.
FLOAT_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float32"}
_FP8_DTYPES = "F8_E4M3", "F8_E5M2"
_SCALE = "_scale_inv"
_MXFP4, _BLOCKS, _EXPONENTS = "MXFP4", "_blocks", "_scales"
_MX_BLOCK, _MX_BIAS = 32, 127
_FP4_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # by the three bits after the sign


class StoredTensor(NamedTuple):
    """A tensor's entry in the header of a safetensors file."""

    file: Location
    shape: tuple[int, ...]
    dtype: str


class TensorFiles:
    """The tensors in a set of safetensors files. Only the last file used is kept mapped.

    `config` is the model's config.json. `tensors` lists what an unquantised model would store.
    Files in an object store may be read from several threads.
    """

    def __init__(self, paths: Sequence[Location], config: Mapping[str, Any]) -> None:
        scheme = config.get("quantization_config") or {}
        self._fp8_block = scheme.get("weight_block_size")  # the rows and columns that share a scale
        self._mapped: tuple[Location, Any] | None = None
        self._remote: dict[Location, Any] = {}  # these hold only a header, so they stay open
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
        self._exponent_files: dict[str, Location] = {}
        self.tensors = found
        if scheme.get("quant_method") == "mxfp4":
            for name in [one.removesuffix(_BLOCKS) for one in found if one.endswith(_BLOCKS)]:
                self._join_mxfp4(name)

    def _join_mxfp4(self, name: str) -> None:
        """List a pair of MXFP4 tensors as the one that they encode."""
        blocks, exponents = (
            self.tensors.pop(name + _BLOCKS),
            self.tensors.pop(name + _EXPONENTS, None),
        )
        is_packed = blocks.dtype == "U8" and blocks.shape[3:] == (_MX_BLOCK // 2,)
        if not (is_packed and exponents and exponents[1:] == (blocks.shape[:3], "U8")):
            raise UserError(
                f"{name}{_BLOCKS} in {blocks.file} is not MXFP4. That needs bytes of the shape "
                f"[experts, out, in / 32, 16], and {name}{_EXPONENTS} of [experts, out, in / 32]."
            )
        experts, outputs, groups, _ = blocks.shape
        shape = experts, groups * _MX_BLOCK, outputs
        self.tensors[name] = StoredTensor(blocks.file, shape, _MXFP4)
        self._exponent_files[name] = exponents.file

    def why_unreadable(self, name: str) -> str | None:
        """Return the reason that a tensor cannot be read as floats, or None if it can."""
        stored = self.tensors[name]
        if stored.dtype in (*FLOAT_DTYPES, _MXFP4):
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
        """Return a slice of a tensor, in its stored dtype, or in fp32 if it is quantised."""
        if name in self._exponent_files:
            return self._read_mxfp4(name, *index)
        values = self._read_stored(self.tensors[name].file, name, index)
        if (scale := self._scales.get(name)) is None or self._fp8_block is None:
            return values
        scales = self._read_stored(scale.file, name + _SCALE, index[:-2]).float()
        # The slice need not start at a block's edge, so look up the block of each row and column.
        for dim, span, block in zip((-2, -1), index[-2:], self._fp8_block, strict=True):
            scales = scales.index_select(dim, torch.arange(span.start, span.stop) // block)
        return scales.mul_(values.float())

    def _read_mxfp4(self, name: str, experts: slice, inputs: slice, outputs: slice) -> Tensor:
        groups = slice(inputs.start // _MX_BLOCK, -(-inputs.stop // _MX_BLOCK))
        index = experts, outputs, groups
        packed = self._read_stored(self.tensors[name].file, name + _BLOCKS, index).int()
        exponents = self._read_stored(self._exponent_files[name], name + _EXPONENTS, index).int()
        magnitudes = torch.tensor(_FP4_MAGNITUDES)
        codes = torch.stack([packed & 0xF, packed >> 4], -1).flatten(-2)  # the low half is first
        values = torch.cat([magnitudes, -magnitudes])[codes].ldexp_(exponents[..., None] - _MX_BIAS)
        first = inputs.start % _MX_BLOCK
        return values.flatten(-2)[..., first : first + inputs.stop - inputs.start].mT

    def close(self) -> None:
        """Unmap the open file, which releases the pages that were read. Reading reopens it."""
        self._mapped = None

    def _read_stored(self, path: Location, name: str, index: Sequence[slice]) -> Tensor:
        with self._open(path) as file:
            return file.get_slice(name)[tuple(index) or ...]

    @contextlib.contextmanager
    def _open(self, path: Location) -> Iterator[Any]:
        try:
            if is_url(path):
                if path not in self._remote:
                    self._remote[path] = open_tensors(path)
                yield self._remote[path]
            else:
                if self._mapped is None or self._mapped[0] != path:
                    self._mapped = path, open_tensors(path)
                yield self._mapped[1]
        except FileNotFoundError:
            raise UserError(f"{path} is missing, and the model's index lists it.") from None
        except (SafetensorError, OSError) as error:
            if isinstance(error, OSError) and is_url(path):
                raise UserError(f"{path} cannot be read: {error.strerror}.") from None
            raise UserError(
                f"{path} is truncated, or is not a safetensors file ({error}). Fetch it again. "
                "In a git clone, run `git lfs pull`."
            ) from None
