"""The token embedding, sharded by vocabulary under tensor parallelism."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.layers.module import Module, ParallelStyle

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime

_MAX_UNSORTED_TOKENS = 3072  # above this, torch's CUDA kernel sorts the tokens and sums in fp32


def lookup(tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """Call `F.embedding`, but sum a repeated token's gradients in fp32 and not in low precision."""
    sums_in_fp32 = tokens.is_cuda and tokens.numel() > _MAX_UNSORTED_TOKENS
    trained = weight.requires_grad and torch.is_grad_enabled()
    if weight.dtype == torch.float32 or sums_in_fp32 or not trained:
        return F.embedding(tokens, weight, padding)
    # All occurrences of a token read the fp32 row of one of them, where their gradients are summed.
    flat = tokens.flatten().long()
    positions = torch.arange(len(flat), device=flat.device)
    one_position = positions.new_empty(len(weight)).scatter_(0, flat, positions)
    rows = F.embedding(flat, weight, padding).float()
    return F.embedding(one_position[tokens], rows).to(weight.dtype)


class Embedding(Module):
    """Maps tokens [B, S] to hidden states [B, S, H].

    A tensor rank returns zeros for tokens outside its shard, and the ranks' outputs are summed.
    """

    parallel_style = ParallelStyle(tensor="embedding")
    weight: Tensor

    def __init__(
        self, vocabulary: int, hidden: int, padding: int | None = None, *, tied: bool = False
    ) -> None:
        super().__init__()
        self.padding = padding  # the local row that a lookup gives no gradient
        self.vocab_start: int | None = None  # the first local token. None: it is not sharded.
        self.declare("weight", {"vocabulary": vocabulary, "hidden": hidden})
        # A lookup reads a few rows, so only the head's matmul would be worth a low-precision copy.
        self.parallel_style = replace(self.parallel_style, fp32_weights=not tied)

    def bind_runtime(self, runtime: "Runtime") -> None:
        rank, rows = runtime.tensor.rank, len(self.weight)
        if runtime.tensor.size > 1:
            self.vocab_start = rank * rows
            if self.padding is not None:
                self.padding = self.padding % rows if self.padding // rows == rank else None

    def forward(self, tokens: Tensor) -> Tensor:
        if (start := self.vocab_start) is None:
            return lookup(tokens, self.weight, self.padding)
        is_local = (tokens >= start) & (tokens < start + len(self.weight))
        return lookup((tokens - start) * is_local, self.weight, self.padding) * is_local[..., None]
