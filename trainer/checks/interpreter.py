"""Finds out whether Triton's interpreter can be trusted with bf16.

Import this only when TRITON_INTERPRET=1 is set.
"""

import functools

import torch
import triton
import triton.language as tl


@triton.jit
def _square(x: tl.tensor) -> None:
    tl.store(x, tl.load(x) * tl.load(x))


@functools.cache
def multiplies_bf16() -> bool:
    """Return whether 3 x 3 is 9 in bf16. Triton 3.7 multiplies the bits as integers."""
    x = torch.full((1,), 3.0, dtype=torch.bfloat16)
    _square[(1,)](x)
    return x.item() == 9.0
