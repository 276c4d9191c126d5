"""Helpers that the Triton kernels share: GPU properties, tile shapes, and a final reduction.

To avoid atomics, a kernel that reduces across programs writes one partial result per program, and
`sum_partials` adds them in a fixed order.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# Ask for fused multiply-adds, which Triton 3.10 no longer emits by default.
FUSE = {"enable_fp_fusion": True}
# With no stated limit on registers, ptxas may spill to fit one more program. For up to 8 warps.
NO_SPILLS = {"maxnreg": 255}


class Gpu(NamedTuple):
    """The properties of a GPU that decide how kernels are launched."""

    major: int  # of the compute capability
    multiprocessors: int


# On a CPU, Triton's interpreter acts as a Hopper with so few SMs that persistent loops iterate.
INTERPRETED_GPU = Gpu(major=9, multiprocessors=2)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """Return a device's properties. Any device but a GPU is taken to run the interpreter."""
    if device.type != "cuda":
        return INTERPRETED_GPU
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.major, properties.multi_processor_count)


def row_tile(columns: int, elements: int) -> tuple[int, int]:
    """Return the shape of a tile that holds complete rows, and about `elements` in all."""
    width = triton.next_power_of_2(columns)
    return max(1, elements // width), width


@triton.jit
def inside(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return index < SIZE, in a form that compiles to nothing if BLOCK divides SIZE."""
    return (index < SIZE) | (SIZE // BLOCK * BLOCK == SIZE)


@triton.jit(do_not_specialize=["num_partials"])
def _sum_partials_kernel(
    partials: tl.tensor,
    out: tl.tensor,
    num_partials: int,
    COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    batch = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, num_partials, BLOCK_M):
        rows = first + tl.arange(0, BLOCK_M)[:, None]
        mask = (rows < num_partials) & (columns < COLUMNS)[None, :]
        offsets = (batch * num_partials + rows) * COLUMNS + columns[None, :]
        total += tl.load(partials + offsets, mask=mask, other=0.0)
    tl.store(out + batch * COLUMNS + columns, tl.sum(total, 0), mask=columns < COLUMNS)


def sum_partials(partials: Tensor, dtype: torch.dtype) -> Tensor:
    """Sum the programs' fp32 partial results, [B, programs, n] -> [B, n], and cast the sum."""
    batch, num_partials, columns = partials.shape
    out = partials.new_empty(batch, columns, dtype=dtype)
    grid = triton.cdiv(columns, 64), batch
    _sum_partials_kernel[grid](partials, out, num_partials, columns, 64, 64, **FUSE)
    return out
