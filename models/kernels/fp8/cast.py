"""Casts matrices to e4m3 with scales that do not depend on the layout, and emulates that exactly.

A scale is the smallest power of two that brings the largest magnitude of its elements within
e4m3's range. So scaling never rounds, a dequantised value is exact in bf16, and casting it again
changes nothing. Where ranks share a scale's elements, they all-reduce that magnitude.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.config.fp8 import FP8_BLOCK
from meshmoe.models.kernels import rehearsal

E4M3 = torch.float8_e4m3fn
MIN_SCALE_EXPONENT = 27  # biased, so 2^-100: that of a row of zeros
_ALIGNMENT = 16  # of both dimensions of a scaled matmul's weight
_MIN_NORMAL = 2.0**-6


class Fp8(NamedTuple):
    """Matrices in e4m3, padded with zeros to the sizes that the GEMMs take."""

    codes: Tensor  # [..., rows, columns]
    scales: Tensor  # [..., rows or blocks of rows, 1 or blocks of columns], fp32


@dataclass(frozen=True)
class Dimension:
    """What a cast has to know of one of a weight's dimensions, if it is not plain."""

    parts: int = 1  # equal parts that each have their own blocks, such as gate and up
    offset: int = 0  # of this rank's elements, in a part of the unsharded dimension
    size: int = 0  # of such a part
    all_reduce_max: Callable[[Tensor], Tensor] | None = None  # if ranks share a scale along it

    def pad(self, x: Tensor, dim: int, multiple: int) -> Tensor:
        """Pad each part with zeros, so that it starts and ends at a global block's edge."""
        local, before = x.shape[dim] // self.parts, self.offset % multiple
        after = -(before + local) % multiple
        if not (before or after):
            return x
        padded = F.pad(x.unflatten(dim, (self.parts, local)), (0, 0) * (-1 - dim) + (before, after))
        return padded.flatten(dim - 1, dim)

    def unpad(self, x: Tensor, dim: int, multiple: int, size: int) -> Tensor:
        """Undo `pad`, for a dimension that had this `size`."""
        if x.shape[dim] == size:
            return x
        parts = x.unflatten(dim, (self.parts, x.shape[dim] // self.parts))
        kept = parts.narrow(dim, self.offset % multiple, size // self.parts)
        return kept.flatten(dim - 1, dim).contiguous()

    def shared_amax(self, amax: Tensor, dim: int) -> Tensor:
        """Return the largest magnitudes over all ranks, from the local ones."""
        if self.all_reduce_max is None:
            return amax
        if not self.size:
            return self.all_reduce_max(amax.contiguous())
        local = amax.movedim(dim, -1).unflatten(-1, (self.parts, amax.shape[dim] // self.parts))
        first, count = self.offset // FP8_BLOCK, local.shape[-1]
        # A caller's own padding may add a block at the end.
        blocks = F.pad(local, (first, self.size // FP8_BLOCK + 2 - first - count))
        shared = self.all_reduce_max(blocks.contiguous())[..., first : first + count]
        return shared.flatten(-2).movedim(-1, dim)


PLAIN = Dimension()


def scales_for(amax: Tensor) -> Tensor:
    """Return the smallest powers of two that bring magnitudes to 448 = 1.75 x 2^8 or less."""
    exponents = ((amax.float().view(torch.int32) + 0x1FFFFF) >> 23) - 8
    return (exponents.clamp(min=MIN_SCALE_EXPONENT) << 23).view(torch.float32)


def _round_to_e4m3_(x: Tensor) -> Tensor:
    """Round fp32 values within e4m3's range in place. It is faster than two casts."""
    # Added to x, this leaves fp32 with room for only the 3 bits of e4m3's mantissa.
    power = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=_MIN_NORMAL)
    return x.add_(power, alpha=1.5 * 2**20).sub_(power, alpha=1.5 * 2**20)


@dataclass(frozen=True)
class Fp8Cast:
    """A recipe, and the value of `kernels.fp8`.

    Its methods take activations [rows, columns], or with `rows` a weight or a stack of them. The
    GEMM reduces over the columns.
    """

    blockwise: bool = False
    kernel: str = "emulated"

    @property
    def is_emulated(self) -> bool:
        return self.kernel not in ("torch", "triton")

    @property
    def uses_triton(self) -> bool:
        """Whether Triton kernels cast. In a compiled region, the compiler fuses the casts."""
        return not self.is_emulated and not torch.compiler.is_compiling()

    @property
    def multiple(self) -> int:
        """What both dimensions of a weight are padded to."""
        return FP8_BLOCK if self.blockwise else _ALIGNMENT

    def is_local(self, columns: Dimension, size: int) -> bool:
        """Return whether rows of this size need neither padding nor another rank for their cast."""
        return columns == PLAIN and size % self.multiple == 0

    def _padded(self, x: Tensor, columns: Dimension, rows: Dimension | None) -> Tensor:
        x = columns.pad(x, -1, self.multiple)
        return x if rows is None else rows.pad(x, -2, self.multiple)

    def _blocks(self, x: Tensor, rows: Dimension | None) -> Tensor:
        """View a padded matrix as [..., row blocks, their rows, column blocks, their columns]."""
        height = FP8_BLOCK if self.blockwise and rows is not None else 1
        width = FP8_BLOCK if self.blockwise else x.shape[-1]
        x = x.unflatten(-2, (x.shape[-2] // height, height))
        return x.unflatten(-1, (x.shape[-1] // width, width))

    def _scales(self, padded: Tensor, columns: Dimension, rows: Dimension | None) -> Tensor:
        blocks = self._blocks(padded, rows)
        if rehearsal.takes_cpu_path(blocks.device):  # where the norm is not vectorised
            amax = blocks.abs().amax((-3, -1))
        else:
            amax = torch.linalg.vector_norm(blocks, torch.inf, (-3, -1))
        amax = columns.shared_amax(amax.float(), -1)
        return scales_for(rows.shared_amax(amax, -2) if rows and self.blockwise else amax)

    def quantize(self, x: Tensor, columns: Dimension = PLAIN, rows: Dimension | None = None) -> Fp8:
        """Return the codes and scales of x, padded and contiguous."""
        x = self._padded(x, columns, rows)
        if self.uses_triton:
            from meshmoe.models.kernels.triton.fp8_cast import cast

            shares_rows = self.blockwise and rows is not None and rows.all_reduce_max
            given = (
                self._scales(x, columns, rows) if columns.all_reduce_max or shares_rows else None
            )
            return cast(x, given, blockwise=self.blockwise, is_weight=rows is not None)
        scales = self._scales(x, columns, rows)
        codes = (self._blocks(x, rows) / scales[..., None, :, None]).to(E4M3)
        return Fp8(codes.reshape(x.shape).contiguous(), scales.contiguous())

    def dequantize(self, rows: Fp8, dtype: torch.dtype) -> Tensor:
        """Return the values of quantised activations, with their padding."""
        if self.uses_triton:
            from meshmoe.models.kernels.triton.fp8_cast import dequantize

            return dequantize(rows, dtype)
        blocks = self._blocks(rows.codes.to(dtype), None)
        return blocks.mul_(rows.scales[..., None, :, None].to(dtype)).view(rows.codes.shape)

    def emulate(
        self, x: Tensor, columns: Dimension = PLAIN, rows: Dimension | None = None
    ) -> Tensor:
        """Return the values that `quantize` would store, in the shape and the dtype of x."""
        padded = self._padded(x, columns, rows) if self.blockwise else x  # or it changes no scale
        scales = self._scales(padded, columns, rows)[..., None, :, None]
        if rehearsal.is_imitating() and not rehearsal.takes_cpu_path(x.device):
            return torch.empty_like(x)  # a GPU's cast has no fp32 temporaries
        values = padded.to(torch.float32, copy=True)
        _round_to_e4m3_(self._blocks(values, rows).mul_(1 / scales)).mul_(scales)
        values = columns.unpad(values.to(x.dtype), -1, self.multiple, x.shape[-1])
        return values if rows is None else rows.unpad(values, -2, self.multiple, x.shape[-2])
