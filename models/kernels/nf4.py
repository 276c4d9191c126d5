"""4-bit NormalFloat weights (NF4; Dettmers et al., 2023, "QLoRA").

A block of 64 weights is divided by its largest magnitude, and each is rounded to the nearest of 16
quantiles of the normal distribution. The block is stored as 32 bytes of codes and a bf16 scale.

Blocks run along the axis of a matrix that tensor parallelism never shards, and each stored row
holds its own scales. So the packed tensor shards like any other, and has the same bytes in every
layout. The formats of bitsandbytes and torchao, whose blocks cross rows, do not.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.kernels import rehearsal

Shape = tuple[int, ...]

BLOCK, _BLOCK_BYTES = 64, 34
_CHUNK_ELEMENTS = 1 << 22  # that are quantised at a time
_LOOKUP_WORDS = 1 << 23
CODE_BOOK = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def quantize(values: Tensor) -> Tensor:
    """Pack the last dimension: [..., n] in fp32 -> [..., 34 x blocks] in uint8."""
    blocks = F.pad(values, (0, -values.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).bfloat16()
    book = torch.tensor(CODE_BOOK).to(values.device)
    normalised = blocks / scales.float().clamp(min=torch.finfo(torch.float32).tiny)
    codes = torch.bucketize(normalised.contiguous(), (book[1:] + book[:-1]) / 2, out_int32=True)
    pairs = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    return torch.cat([pairs, scales.contiguous().view(torch.uint8)], -1).flatten(-2)


def _decode(words: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the four values of each 16-bit word of codes: [...] -> [..., 4]."""
    shifts = torch.arange(0, 16, 4, device=words.device, dtype=words.dtype)
    return torch.tensor(CODE_BOOK, dtype=dtype, device=words.device)[
        words[..., None] >> shifts & 15
    ]


@functools.cache
def _table(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `_decode` of every word. Four 16-bit values are looked up as one int64."""
    with torch.inference_mode(False):
        table = _decode(torch.arange(1 << 16), dtype).to(device)
    return table.view(torch.int64)[:, 0] if dtype.itemsize == 2 else table


def _look_up(words: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute `_decode` with the table, in chunks that bound the memory of the indices."""
    values = words.new_empty(*words.shape, 4, dtype=dtype)
    if rehearsal.is_imitating() or not words.numel():
        return values
    table, rows = _table(dtype, words.device), max(1, _LOOKUP_WORDS // words[0].numel())
    for chunk, out in zip(words.split(rows), values.split(rows), strict=True):
        entries = out.view(table.dtype).view(-1, *table.shape[1:])
        torch.index_select(table, 0, chunk.int().flatten(), out=entries)
    return values


def dequantize(packed: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Invert `quantize`, for a last dimension of `size`."""
    blocks = packed.unflatten(-1, (-1, _BLOCK_BYTES))
    words, scales = blocks.view(torch.uint16)[..., :-1], blocks.view(torch.bfloat16)[..., -1:]
    # The compiler fuses all of this into one kernel.
    values = (
        _decode(words.int(), dtype) if torch.compiler.is_compiling() else _look_up(words, dtype)
    )
    values = values.view(*blocks.shape[:-1], BLOCK).mul_(scales.to(dtype))
    return values.flatten(-2)[..., :size]


class Nf4Layout(NamedTuple):
    """How a matrix [..., out, in] is packed: along `in`, or if `transposed` along `out`."""

    size: int  # of that axis
    transposed: bool

    def swapped(self, by_dim: Sequence) -> tuple:
        """Reorder a value for each dimension, from the matrix's order to the stored one or back."""
        *leading, rows, columns = by_dim
        return (*leading, columns, rows) if self.transposed else tuple(by_dim)

    def packed_shape(self, shape: Sequence[int]) -> Shape:
        return *self.swapped(shape)[:-1], math.ceil(self.size / BLOCK) * _BLOCK_BYTES

    def matrix_shape(self, packed_shape: Sequence[int]) -> Shape:
        return self.swapped((*packed_shape[:-1], self.size))

    def pack(self, matrix: Tensor) -> Tensor:
        return quantize(matrix.mT if self.transposed else matrix)

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the matrix. If it is stored transposed, that is a transposed view."""
        values = dequantize(packed, self.size, dtype)
        return values.mT if self.transposed else values

    def fill(self, shard: Tensor, offsets: Shape, read: Callable[[Tensor, Shape], None]) -> None:
        """Quantise into a packed `shard` a chunk at a time, from slices that `read` fills."""
        rows = max(1, _CHUNK_ELEMENTS // math.prod(self.matrix_shape((1, *shard.shape[1:]))))
        for index, chunk in enumerate(shard.split(rows)):
            values = torch.empty(self.matrix_shape(chunk.shape), device=shard.device)
            read(values, self.swapped((offsets[0] + index * rows, *offsets[1:])))
            chunk.copy_(self.pack(values))
