"""How a matrix product is cut into tiles, in what order they run, and how one is computed."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

# Fused multiply-adds, which Triton 3.10 no longer makes unasked.
FUSE = {"enable_fp_fusion": True}


class Tile(NamedTuple):
    """A program's [m, n] block of the result, summed k at a time with `stages` loads under way."""

    m: int
    n: int
    k: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        blocks = {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k}
        return blocks | {"num_warps": self.warps, "num_stages": self.stages} | FUSE


class Tiles(NamedTuple):
    """A tile for each kernel. All but `outer` share one map of row tiles, and so one `m`."""

    glu: Tile
    glu_backward: Tile
    product: Tile
    outer: Tile


# Fixed, as a tuned size would change the order of the sums from run to run. Each fits 99 KB of
# shared memory, and has 8 warps where 4 spill registers. `outer` has more stages because Triton
# splits them between the load of the token indices and the load that depends on it.
_16_BITS = Tiles(
    glu=Tile(128, 128, 64, warps=8, stages=3),
    glu_backward=Tile(128, 128, 64, warps=8, stages=3),
    product=Tile(128, 128, 64, warps=4, stages=3),
    outer=Tile(128, 128, 64, warps=8, stages=5),
)
_32_BITS = Tiles(
    glu=Tile(64, 64, 16, warps=8, stages=3),
    glu_backward=Tile(64, 64, 16, warps=4, stages=3),
    product=Tile(64, 64, 16, warps=8, stages=3),
    outer=Tile(64, 64, 16, warps=4, stages=5),
)
TILES = {torch.bfloat16: _16_BITS, torch.float16: _16_BITS, torch.float32: _32_BITS}


@triton.jit
def place_tile(index: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tuple:
    """Walk bands 8 tiles high, so that programs that run together share both operands in L2."""
    first = index // (8 * tiles_n) * 8
    height = tl.minimum(tiles_m - first, 8)
    within = index % (8 * tiles_n)
    return first + within % height, within // height


@triton.jit
def inside(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """index < SIZE, in a form that compiles to nothing where whole blocks fill SIZE."""
    return (index < SIZE) | (SIZE % BLOCK == 0)


@triton.jit
def multiply(
    row_starts: tl.tensor,
    column_starts: tl.tensor,
    real_columns: tl.tensor,
    DEPTH: tl.constexpr,
    COLUMN_STEP: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The fp32 product of the rows and the columns, DEPTH long, that start at these pointers."""
    steps = tl.arange(0, BLOCK_K)
    left = row_starts[:, None] + steps[None, :]
    right = column_starts[None, :] + steps[:, None] * COLUMN_STEP
    total = tl.zeros((row_starts.shape[0], column_starts.shape[0]), tl.float32)
    for done in range(0, DEPTH, BLOCK_K):
        real = inside(done + steps, DEPTH, BLOCK_K)
        a = tl.load(left, mask=real[None, :], other=0.0)
        b = tl.load(right, mask=real[:, None] & real_columns[None, :], other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        left += BLOCK_K
        right += BLOCK_K * COLUMN_STEP
    return total
