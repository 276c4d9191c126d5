"""Our Triton grouped GEMMs, for experts with LoRA adapters or NF4 weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from meshmoe.models.kernels.adapted_experts import Block, SortedRows
from meshmoe.models.kernels.compiled import compiled
from meshmoe.models.kernels.matmul import FrozenMatmul, Matmul
from meshmoe.models.kernels.permute import sort_pairs
from meshmoe.models.kernels.triton.matmul import grouped_matmul, grouped_wgrad
from meshmoe.models.kernels.triton.sort import ExpertRows, sort_by_expert
from meshmoe.models.kernels.triton.tiles import Schedule


@dataclass(frozen=True)
class _TritonBlock(Block):
    """All local experts, with each one's rows padded to full tiles."""

    tables: ExpertRows
    schedule: Schedule

    def values(self, matmul: Matmul, stored: Tensor, dtype: torch.dtype) -> Tensor:
        if stored.is_cuda and isinstance(matmul, FrozenMatmul) and matmul.nf4 is not None:
            return compiled(FrozenMatmul.values)(matmul, stored, dtype)  # one pass over memory
        return super().values(matmul, stored, dtype)

    def _matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        transposed = not matrices.is_contiguous()
        stored = matrices.mT if transposed else matrices
        return grouped_matmul(x, stored, self.tables, self.schedule, transposed=transposed)

    def _wgrad(self, grad: Tensor, x: Tensor) -> Tensor:
        out = x.new_empty(len(self.counts), grad.shape[1], x.shape[1])
        grouped_wgrad(out, grad, x, self.tables, self.schedule, tokens_left=True, accumulate=False)
        return out


def in_triton_tiles(
    tokens: Tensor, expert_ids: Tensor, num_pairs: int, num_experts: int, *, allow_tma: bool
) -> SortedRows:
    """Sort the pairs into the rows that the Triton GEMMs take."""
    aligned = tokens.new_empty(16)  # as every operand is, once `Block` has padded it
    schedule = Schedule.choose(aligned, aligned, allow_tma=allow_tma)
    tile = schedule.tiles.matmul.m
    tables = sort_by_expert(expert_ids, num_experts, num_pairs, tile)
    # The wgrad kernel gathers one operand by token. Here that is in rows already.
    rows = torch.arange(len(tables.slot_of_row), device=tokens.device, dtype=torch.int32)
    tables = tables._replace(row_of_slot=rows[:, None], slot_of_row=rows)
    pairs = sort_pairs(expert_ids, num_pairs, num_experts)
    counts = pairs.tokens_per_expert + -pairs.tokens_per_expert % tile
    offsets, everything = counts.cumsum(0, dtype=torch.int32), slice(None)
    block = _TritonBlock(everything, everything, counts, offsets, tables, schedule)
    return SortedRows(pairs.padded_permutation(tile, len(rows)), [block])
