"""Hands an activation's FP8 form from the kernel that produced it to the GEMM that reads it.

A norm or a GLU has its output in registers, so casting it there saves a pass over memory. Modules
still pass each other the bf16 tensor, which the wgrad needs. Its FP8 form waits here, under the
tensor's storage, until it is taken or that storage is freed.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from meshmoe.models.kernels.fp8.cast import PLAIN, Dimension, Fp8, Fp8Cast


class _Offer(NamedTuple):
    cast: Fp8Cast
    rows: Fp8
    version: int  # of the tensor, which a write in place would change


_offers: weakref.WeakKeyDictionary[torch.UntypedStorage, _Offer] = weakref.WeakKeyDictionary()


def offer(x: Tensor, rows: Fp8, cast: Fp8Cast) -> None:
    """Record `rows` as the cast of x, which is a new, contiguous tensor."""
    if rows.codes.shape[-1] == x.shape[-1] and not x.is_inference():
        _offers[x.untyped_storage()] = _Offer(cast, rows, x._version)


def quantized(x: Tensor, cast: Fp8Cast, columns: Dimension = PLAIN) -> Fp8:
    """Return activations [rows, columns] in FP8: from their producer, or else cast now."""
    found = _offers.get(x.untyped_storage()) if cast.uses_triton else None
    if found is None or (found.cast, found.version, columns) != (cast, x._version, PLAIN):
        return cast.quantize(x, columns)
    count, size = found.rows.codes.shape
    first, within = divmod(int(x.storage_offset()), size)
    if within or x.shape[1] != size or not x.is_contiguous():
        return cast.quantize(x, columns)
    if first + len(x) == count:  # a dispatcher may take the rows in several chunks
        del _offers[x.untyped_storage()]
    return Fp8(*(tensor[first : first + len(x)] for tensor in found.rows))


def dequantized(rows: Fp8, cast: Fp8Cast, dtype: torch.dtype, size: int) -> Tensor:
    """Return the first `size` columns of FP8 activations in `dtype`, with their cast on offer."""
    x = PLAIN.unpad(cast.dequantize(rows, dtype), -1, cast.multiple, size)
    if cast.uses_triton:
        offer(x, rows, cast)
    return x


def rounded(x: Tensor, cast: Fp8Cast) -> Tensor:
    """Return activations as they would arrive, had they been sent in FP8."""
    if cast.is_emulated:
        return cast.emulate(x)
    return dequantized(quantized(x, cast), cast, x.dtype, x.shape[1])
