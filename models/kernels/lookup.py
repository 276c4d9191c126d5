"""An embedding lookup whose gradient is summed in fp32."""

import torch
from torch import Tensor
from torch.nn import functional as F

_MOST_UNSORTED_TOKENS = 3072  # above this, torch's CUDA kernel sorts the tokens and sums in fp32


def lookup(tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """`F.embedding`, which would otherwise sum a repeated token's gradients in low precision."""
    sums_in_fp32 = tokens.is_cuda and tokens.numel() > _MOST_UNSORTED_TOKENS
    trained = weight.requires_grad and torch.is_grad_enabled()
    if weight.dtype == torch.float32 or sums_in_fp32 or not trained:
        return F.embedding(tokens, weight, padding)
    # All occurrences of a token read the fp32 row of one of them, where their gradients then meet.
    flat = tokens.flatten().long()
    places = torch.arange(len(flat), device=flat.device)
    one_place = places.new_empty(len(weight)).scatter_(0, flat, places)
    rows = F.embedding(flat, weight, padding).float()
    return F.embedding(one_place[tokens], rows).to(weight.dtype)
