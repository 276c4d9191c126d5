"""A dense matmul, and the output layer with its loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.kernels.loss import IGNORED_LABEL, VocabularyShare, summed_cross_entropy
from meshmoe.trainer.checks.case import Case, Draw, Stored, Tensors

_PADDING_ROWS, _IGNORED_SHARE = 5, 0.1
_OTHER_SHARDS = 8.0  # the log-sum-exp that stands for the rest of a sharded vocabulary


@dataclass(frozen=True)
class MatmulCase(Case):
    """The other references trust the device's matmul, so this one runs on the host."""

    size: int

    @property
    def longest_sum(self) -> int:
        return self.size

    def inputs(self, draw: Draw) -> Tensors:
        size = self.size
        return {"x": draw.normal(size, size), "weight": draw.normal(size, size, std=size**-0.5)}

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        return lambda x: {"out": F.linear(x["x"], x["weight"])}

    def reference(self, x: Tensors, stored: Stored) -> Tensors:
        return {"out": stored(x["x"].cpu() @ x["weight"].cpu().T).to(x["x"].device)}


@dataclass(frozen=True)
class LossCase(Case):
    tokens: int
    hidden: int
    vocabulary: int
    sharded: bool = False  # a tensor rank's rows: padded, and with half of the labels elsewhere

    @property
    def longest_sum(self) -> int:
        return max(self.tokens, self.hidden, self.vocabulary)

    @property
    def _rows(self) -> int:
        return max(1, self.vocabulary - _PADDING_ROWS) if self.sharded else self.vocabulary

    def inputs(self, draw: Draw) -> Tensors:
        every = self._rows * (2 if self.sharded else 1)
        labels = (draw.uniform(self.tokens) * every).long().clamp(max=every - 1)
        return {
            "x": draw.leaf(self.tokens, self.hidden),
            "weight": draw.leaf(self.vocabulary, self.hidden, std=2 * self.hidden**-0.5),
            "labels": labels.where(draw.uniform(self.tokens) > _IGNORED_SHARE, IGNORED_LABEL),
        }

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        share = VocabularyShare(self._rows, self._rows, _join) if self.sharded else None

        def call(x: Tensors) -> Tensors:
            arguments = x["x"], x["weight"], x["labels"], share
            return {"loss": summed_cross_entropy(*arguments, kernel=kernel)}

        return call

    def reference(self, x: Tensors, stored: Stored) -> Tensors:
        logits = stored(x["x"] @ x["weight"][: self._rows].T)
        totals, counted = logits.logsumexp(-1), x["labels"] != IGNORED_LABEL
        labels = x["labels"] - self._rows if self.sharded else x["labels"]
        if self.sharded:
            totals = _join(totals)
        chosen = logits.gather(1, labels.clamp(min=0)[:, None])[:, 0]
        # A label on another rank adds nothing to this rank's sum, but does to its gradient.
        losses = (totals - chosen).where(labels >= 0, totals - totals.detach())
        return {"loss": losses[counted].sum()}

    def halved(self) -> Self | None:
        return replace(self, tokens=self.tokens // 2) if self.tokens > 1 else None


def _join(log_sum_exp: Tensor) -> Tensor:
    return torch.logaddexp(log_sum_exp, torch.full_like(log_sum_exp, _OTHER_SHARDS))
