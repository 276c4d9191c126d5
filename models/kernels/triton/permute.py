"""Permutes tokens into rows, and unpermutes rows into a sum for each token.

Each operation is the other's gradient. Both iterate over tokens and not over rows, so a token is
read or written once, and no atomics are needed.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from meshmoe.models.kernels.permute import Permutation
from meshmoe.models.kernels.triton.common import FUSE, row_tile

_TILE_ELEMENTS, _MAX_COLUMNS = 2048, 512


@triton.jit(do_not_specialize=["num_tokens"])
def _permute_kernel(
    values: tl.tensor,
    row_of_slot: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Copy each token to the row of each of its K slots."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    in_range = tokens < num_tokens
    tile = tl.load(values + tokens * COLUMNS + columns, mask=in_range & (columns < COLUMNS))
    for k in tl.static_range(K):
        rows = tl.load(row_of_slot + tokens * K + k, mask=in_range, other=-1).to(tl.int64)
        tl.store(out + rows * COLUMNS + columns, tile, mask=(rows >= 0) & (columns < COLUMNS))


@triton.jit(do_not_specialize=["num_tokens"])
def _unpermute_kernel(
    values: tl.tensor,
    row_of_slot: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Sum the rows of each token's K slots, in fp32."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    in_range = tokens < num_tokens
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in tl.static_range(K):
        rows = tl.load(row_of_slot + tokens * K + k, mask=in_range, other=-1).to(tl.int64)
        used = (rows >= 0) & (columns < COLUMNS)
        total += tl.load(values + rows * COLUMNS + columns, mask=used, other=0.0).to(tl.float32)
    tl.store(out + tokens * COLUMNS + columns, total, mask=in_range & (columns < COLUMNS))


def _launch(kernel: Any, values: Tensor, row_of_slot: Tensor, num_rows: int) -> Tensor:
    (num_tokens, top_k), columns = row_of_slot.shape, values.shape[1]
    out = values.new_empty(num_rows, columns)
    block_m, block_n = row_tile(min(columns, _MAX_COLUMNS), _TILE_ELEMENTS)
    grid = triton.cdiv(num_tokens, block_m), triton.cdiv(columns, block_n)
    sizes = num_tokens, top_k, columns, block_m, block_n
    kernel[grid](values.contiguous(), row_of_slot, out, *sizes, num_warps=8, **FUSE)
    return out


def unpermute(rows: Tensor, row_of_slot: Tensor) -> Tensor:
    """Sum each token's rows in fp32: [R, n] -> [T, n]."""
    return _launch(_unpermute_kernel, rows, row_of_slot, len(row_of_slot))


@dataclass(frozen=True)
class SlotMap(Permutation):
    """The Triton implementation of a permutation, given as the row of each routing slot."""

    row_of_slot: Tensor  # [T, K], -1 where a slot has no row
    num_rows: int

    def move(self, values: Tensor, *, inverse: bool) -> Tensor:
        if inverse:
            return unpermute(values, self.row_of_slot)
        return _launch(_permute_kernel, values, self.row_of_slot, self.num_rows)
