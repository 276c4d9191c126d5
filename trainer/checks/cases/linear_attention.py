"""Cases for the recurrence of Gated DeltaNet and Mamba-2."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.attention.mixer import Documents
from meshmoe.models.kernels.chunked_scan import CHUNK
from meshmoe.models.kernels.linear_attention import linear_attention
from meshmoe.trainer.checks.case import Case, RandomTensors, Rounding, Tensors


@dataclass(frozen=True)
class LinearAttentionCase(Case):
    """The chunked recurrence on q, k and v of shape [B, S, heads, D], against the plain one."""

    batch: int
    length: int
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    delta_rule: bool
    documents: bool = False

    @property
    def reduction_length(self) -> int:
        return max(self.key_size, self.value_size) * CHUNK

    def inputs(self, random: RandomTensors) -> Tensors:
        rows = self.batch, self.length
        keys = F.normalize(random.normal(*rows, self.key_heads, self.key_size), dim=-1)
        # The heads' memories run from a few tokens to several chunks.
        rates = torch.logspace(-2, 0, self.heads, device=random.device)
        x = {
            "q": random.leaf(*rows, self.key_heads, self.key_size, std=self.key_size**-0.5),
            "k": keys.requires_grad_(),
            "v": random.leaf(*rows, self.heads, self.value_size),
            "log_decay": (-rates * random.uniform(*rows, self.heads)).requires_grad_(),
        }
        if self.delta_rule:
            x["beta"] = random.uniform(*rows, self.heads).requires_grad_()
        return x

    def _starts(self) -> Tensor:
        """Return a CPU mask [B, S] of the documents' first tokens. One document has length 1."""
        starts = torch.zeros(self.batch, self.length, dtype=torch.bool)
        if self.documents:
            starts[:, self.length // 3 : self.length // 3 + 2] = starts[0, -2:] = True
        return starts

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        documents = Documents(self._starts()) if self.documents else None
        if documents is not None:
            documents.positions = documents.positions.to(device)
            documents.offsets = documents.offsets.to(device)

        def call(x: Tensors) -> Tensors:
            operands = x["q"], x["k"], x["v"], x["log_decay"], x.get("beta")
            return {"out": linear_attention(*operands, documents, kernel)}

        return call

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        copies, device = self.heads // self.key_heads, x["v"].device
        q, k = (rounded(x[name].repeat_interleave(copies, 2)) for name in "qk")
        decay = x["log_decay"].exp() * ~self._starts().to(device)[..., None]
        state, outs = q.new_zeros(self.batch, self.heads, self.key_size, self.value_size), []
        for t in range(self.length):
            state, update = state * decay[:, t, :, None, None], x["v"][:, t]
            if self.delta_rule:
                held = (rounded(state) * k[:, t, :, :, None]).sum(2)
                update = rounded(x["beta"][:, t, :, None] * (update - held))
            state = state + rounded(k[:, t, :, :, None] * update[:, :, None])
            outs.append((rounded(state) * q[:, t, :, :, None]).sum(2))
        return {"out": rounded(torch.stack(outs, 1))}

    def halved(self) -> Self | None:
        if self.batch > 1:
            return replace(self, batch=self.batch // 2)
        return replace(self, length=self.length // 2) if self.length > CHUNK else None
