"""Cross-entropy over a chunk of logits in their dtype, with the gradient written in place.

The log-sum-exp is computed online (Milakov and Gimelshein, 2018), so the logits are read only
twice. The two passes are separate launches, because vocabulary shards must combine their
log-sum-exps in between.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshmoe.models.kernels.triton.common import FUSE, row_tile

_TILE_ELEMENTS = 4096


@triton.jit(do_not_specialize=["num_rows", "first_id", "valid_columns"])
def _logsumexp_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    lse: tl.tensor,
    label_logits: tl.tensor,
    num_rows: int,
    first_id: int,
    valid_columns: int,
    V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Compute each row's log-sum-exp with a running maximum, and look up its label's logit."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = rows < num_rows
    # Finite, so that a shard that is all padding gives -inf and not NaN.
    largest = tl.full((BLOCK_M,), -3.0e38, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    for first in range(0, V, BLOCK_V):
        columns = first + tl.arange(0, BLOCK_V)[None, :]
        mask = row_mask[:, None] & (columns < V)
        tile = tl.load(logits + rows[:, None] * V + columns, mask=mask, other=0.0).to(tl.float32)
        tile = tl.where(columns < valid_columns, tile, -float("inf"))
        larger = tl.maximum(largest, tl.max(tile, 1))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(tile - larger[:, None]), 1)
        largest = larger
    tl.store(lse + rows, largest + tl.log(total), mask=row_mask)
    column = tl.load(labels + rows, mask=row_mask, other=-1) - first_id
    in_shard = (column >= 0) & (column < valid_columns)
    label_logit = tl.load(logits + rows * V + column, mask=in_shard, other=0.0).to(tl.float32)
    tl.store(label_logits + rows, label_logit, mask=row_mask)


@triton.jit(do_not_specialize=["num_rows", "first_id", "valid_columns"])
def _grad_logits_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    IGNORED: tl.constexpr,
    num_rows: int,
    first_id: int,
    valid_columns: int,
    V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Overwrite the logits with softmax - one_hot(label), which is 0 for ignored tokens."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    pointers, mask = logits + rows * V + columns, (rows < num_rows) & (columns < V)
    label = tl.load(labels + rows, mask=rows < num_rows, other=IGNORED)
    tile = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    grad = tl.exp(tile - tl.load(lse + rows, mask=rows < num_rows, other=0.0))
    grad = tl.where(columns == label - first_id, grad - 1, grad)
    if scale is not None:
        grad *= tl.load(scale).to(tl.float32)
    tl.store(pointers, tl.where((label != IGNORED) & (columns < valid_columns), grad, 0.0), mask)


def _sizes(logits: Tensor, first_id: int, valid_columns: int) -> tuple[int, ...]:
    num_rows, columns = logits.shape
    tile = row_tile(min(columns, _TILE_ELEMENTS), _TILE_ELEMENTS)
    return num_rows, first_id, valid_columns, columns, *tile


def logsumexp(
    logits: Tensor, labels: Tensor, first_id: int, valid_columns: int
) -> tuple[Tensor, Tensor]:
    """Return each row's log-sum-exp and its label's logit, in fp32.

    `logits` [T, V] may be one vocabulary shard: column 0 is token `first_id`, and the columns from
    `valid_columns` on are padding. A label outside the shard gets the logit 0.
    """
    lse, label_logits = logits.new_empty(2, len(logits), dtype=torch.float32)
    sizes = _sizes(logits, first_id, valid_columns)
    grid = (triton.cdiv(len(logits), sizes[-2]),)
    _logsumexp_kernel[grid](logits, labels, lse, label_logits, *sizes, num_warps=8, **FUSE)
    return lse, label_logits


def grad_logits_(
    logits: Tensor,
    labels: Tensor,
    first_id: int,
    valid_columns: int,
    lse: Tensor,
    scale: Tensor | None,
    ignored: int,
) -> None:
    """Overwrite the logits with the gradient of `scale` times the summed loss."""
    sizes = _sizes(logits, first_id, valid_columns)
    grid = triton.cdiv(len(logits), sizes[-2]), triton.cdiv(logits.shape[1], sizes[-1])
    _grad_logits_kernel[grid](logits, labels, lse, scale, ignored, *sizes, num_warps=8, **FUSE)
