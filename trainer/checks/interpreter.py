"""Finds out whether Triton's interpreter can be trusted with bf16. Import it only under that."""

import functools

import torch
import triton
import triton.language as tl


@triton.jit
def _square(x: tl.tensor) -> None:
    tl.store(x, tl.load(x) * tl.load(x))


@functools.cache
def multiplies_bf16() -> bool:
    """Triton 3.7's does its arithmetic on the bits, as if they were integers."""
    x = torch.full((1,), 3.0, dtype=torch.bfloat16)
    _square[(1,)](x)
    return x.item() == 9.0
