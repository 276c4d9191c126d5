"""Multi-token prediction (MTP; DeepSeek-AI, 2024, "DeepSeek-V3 Technical Report").

At position i, MTP layer k joins the previous layer's hidden state with the embedding of token
i + k, runs a block of its own, and predicts token i + k + 1 with the decoder's head. Its block is
one of the decoder's `layers`, so every plan applies to it. `Decoder.forward` runs the chain.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.attention.mixer import Documents
from meshmoe.models.config import ModelConfig
from meshmoe.models.kernels.loss import IGNORED_LABEL
from meshmoe.models.layers.linear import Linear
from meshmoe.models.layers.module import Module
from meshmoe.models.layers.norms import hidden_norm


class MtpTargets(NamedTuple):
    """The input tokens and the labels of each MTP layer, [B, S, layers]."""

    tokens: Tensor
    labels: Tensor


def mtp_targets(
    tokens: Tensor, labels: Tensor, documents: Documents | None, depth: int
) -> MtpTargets:
    """Shift full sequences [B, S] for each MTP layer.

    A position that would look past the end of its document or sequence gets token 0 and no label.
    """
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    if documents is not None:
        positions = documents.positions

    def ahead(values: Tensor, fill: int) -> Tensor:
        """[B, S] -> [B, S, depth]: the values from 1 to `depth` positions later."""
        return F.pad(values, (0, depth), value=fill)[:, 1:].unfold(1, depth, 1)

    inside = ahead(positions, -1) > torch.arange(depth, device=tokens.device)
    return MtpTargets(
        ahead(tokens, 0).where(inside, 0), ahead(labels, IGNORED_LABEL).where(inside, IGNORED_LABEL)
    )


class MtpInput(Module):
    """Joins a later token's embedding with a hidden state, as the input of an MTP layer's block."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding_norm = hidden_norm(config)
        self.hidden_norm = hidden_norm(config)
        self.proj = Linear(hidden=config.hidden_size, joined=2 * config.hidden_size)

    def forward(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        parts = self.embedding_norm(embedded).to(hidden.dtype), self.hidden_norm(hidden)
        return self.proj(torch.cat(parts, -1))


class MtpEnds(Module):
    """What lies before and after an MTP layer's block."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input = MtpInput(config)
        self.norm = hidden_norm(config)
