"""Tile sizes and launch schedules of the grouped GEMMs, and the loading and storing of tiles.

On sm90 and later the kernels are persistent: a program stays on its SM and loops over tiles, and
TMA moves every operand that is not gathered. The fallback, for sm80, launches the same kernels with
one program per tile and with pointers in place of tensor descriptors.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from meshmoe.models.kernels.triton.common import FUSE, NO_SPILLS, gpu_of, inside

_TMA_ALIGNMENT = 16  # bytes, of an address and of a stride
_LARGE_SHARED_MEMORY = (9, 10, 11)  # 227 KB. The other GPUs' tiles fit 99 KB.


class Tile(NamedTuple):
    """A program's [m, n] block of the result, reduced k at a time in a pipeline of `stages`."""

    m: int
    n: int
    k: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        """Return the keyword arguments of a kernel launch."""
        blocks = {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k}
        return blocks | {"num_warps": self.warps, "num_stages": self.stages} | NO_SPILLS | FUSE


class Tiles(NamedTuple):
    """A tile for each kernel. All but `wgrad` share one table of row tiles, and so one `m`."""

    glu: Tile  # n columns of the gate, and as many of the up-projection
    glu_backward: Tile
    matmul: Tile
    wgrad: Tile
    programs_per_multiprocessor: int


# `wgrad` has more stages because Triton splits them between the load of the token indices and the
# load that depends on it.
LARGE = Tiles(
    glu=Tile(128, 128, 64, warps=8, stages=3),
    glu_backward=Tile(128, 128, 64, warps=8, stages=4),
    matmul=Tile(128, 256, 64, warps=8, stages=3),
    wgrad=Tile(128, 256, 64, warps=8, stages=5),
    programs_per_multiprocessor=1,
)
SMALL = Tiles(
    glu=Tile(128, 64, 64, warps=8, stages=3),
    glu_backward=Tile(128, 128, 64, warps=8, stages=3),
    matmul=Tile(128, 128, 64, warps=8, stages=3),
    wgrad=Tile(128, 128, 64, warps=8, stages=5),
    programs_per_multiprocessor=1,
)
FP32 = Tiles(
    glu=Tile(64, 64, 16, warps=8, stages=3),
    glu_backward=Tile(64, 64, 16, warps=8, stages=3),
    matmul=Tile(64, 64, 16, warps=8, stages=3),
    wgrad=Tile(64, 64, 16, warps=8, stages=5),
    programs_per_multiprocessor=2,
)


class Schedule(NamedTuple):
    """How one call of the experts launches its GEMMs."""

    tiles: Tiles
    tma: bool
    multiprocessors: int

    @classmethod
    def choose(cls, w_in: Tensor, w_out: Tensor, *, allow_tma: bool) -> "Schedule":
        """Use TMA if the GPU has it, and the weights' rows are aligned for it."""
        gpu = gpu_of(w_in.device)
        offsets = [n for w in (w_in, w_out) for n in (w.storage_offset(), w.shape[-1])]
        aligned = all(n * w_in.element_size() % _TMA_ALIGNMENT == 0 for n in offsets)
        tma = allow_tma and aligned and gpu.major >= 9
        if w_in.dtype == torch.float32:
            tiles = FP32
        else:
            tiles = LARGE if tma and gpu.major in _LARGE_SHARED_MEMORY else SMALL
        return cls(tiles, tma, gpu.multiprocessors)

    def grid(self, num_tiles: int) -> tuple[int]:
        """Return the launch grid: one program per tile, or with TMA just enough to fill the GPU."""
        if not self.tma:
            return (num_tiles,)
        return (min(num_tiles, self.multiprocessors * self.tiles.programs_per_multiprocessor),)

    def operand(self, matrices: Tensor, rows: int, columns: int) -> Any:
        """Return what `load_tile` takes, for contiguous [n, R, C] in tiles of [rows, columns]."""
        return TensorDescriptor.from_tensor(matrices, [1, rows, columns]) if self.tma else matrices


@triton.jit
def place_tile(index: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tuple:
    """Map a linear index to a tile, in bands 8 tiles high, for reuse of operands in L2."""
    first = index // (8 * tiles_n) * 8
    height = tl.minimum(tiles_m - first, 8)
    within = index % (8 * tiles_n)
    return first + within % height, within // height


@triton.jit
def tile_pointers(
    matrices: tl.tensor,
    index: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple:
    """Return the pointers and the mask of a tile of `matrices[index]`, which is [R, C]."""
    rows = row + tl.arange(0, BLOCK_R)[:, None]
    columns = column + tl.arange(0, BLOCK_C)[None, :]
    pointers = matrices + index.to(tl.int64) * (R * C) + (rows * C + columns)
    return pointers, inside(rows, R, BLOCK_R) & inside(columns, C, BLOCK_C)


@triton.jit
def load_tile(
    matrices: tl.tensor,
    index: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tl.tensor:
    """Load a tile of `matrices[index]` through a descriptor or a pointer. Outside [R, C] is 0."""
    if isinstance(matrices, tl.tensor_descriptor):
        tile = matrices.load([index, row, column]).reshape(BLOCK_R, BLOCK_C)
    else:
        pointers, mask = tile_pointers(matrices, index, row, column, R, C, BLOCK_R, BLOCK_C)
        tile = tl.load(pointers, mask=mask, other=0.0)
    return tile


@triton.jit
def gather_tile(
    values: tl.tensor, tokens: tl.tensor, column: tl.tensor, C: tl.constexpr, BLOCK_C: tl.constexpr
) -> tl.tensor:
    """Load these tokens' rows of `values` [T, C], from `column` on. Token -1 gives zeros."""
    columns = column + tl.arange(0, BLOCK_C)[None, :]
    mask = (tokens >= 0)[:, None] & inside(columns, C, BLOCK_C)
    return tl.load(values + tokens.to(tl.int64)[:, None] * C + columns, mask=mask, other=0.0)


@triton.jit
def halves(tile: tl.tensor) -> tuple:
    """Split a tile into its left and right columns, so that an epilogue needs fewer registers."""
    pairs = tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2))
    left, right = tl.split(tl.permute(pairs, (0, 2, 1)))
    return left, right
