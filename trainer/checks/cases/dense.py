"""Cases for a dense matmul, and for the output layer with its cross-entropy."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.kernels.loss import IGNORED_LABEL, VocabShard, summed_cross_entropy
from meshmoe.trainer.checks.case import Case, RandomTensors, Rounding, Tensors

_PADDING_ROWS, _IGNORED_FRACTION = 5, 0.1
_OTHER_SHARDS_LSE = 8.0  # stands for the log-sum-exp over the rest of the vocabulary


@dataclass(frozen=True)
class MatmulCase(Case):
    """A square matmul. The other references trust the device's, so this one's runs on the CPU."""

    size: int

    @property
    def reduction_length(self) -> int:
        return self.size

    def inputs(self, random: RandomTensors) -> Tensors:
        size = self.size
        return {"x": random.normal(size, size), "weight": random.normal(size, size, std=size**-0.5)}

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        return lambda x: {"out": F.linear(x["x"], x["weight"])}

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        return {"out": rounded(x["x"].cpu() @ x["weight"].cpu().T).to(x["x"].device)}


@dataclass(frozen=True)
class LossCase(Case):
    """The output projection of hidden states [T, H], and the summed cross-entropy."""

    tokens: int
    hidden: int
    vocabulary: int
    sharded: bool = False  # one vocabulary shard: padded, and with half of the labels elsewhere

    @property
    def reduction_length(self) -> int:
        return max(self.tokens, self.hidden, self.vocabulary)

    @property
    def _unpadded_rows(self) -> int:
        return max(1, self.vocabulary - _PADDING_ROWS) if self.sharded else self.vocabulary

    def inputs(self, random: RandomTensors) -> Tensors:
        num_ids = self._unpadded_rows * (2 if self.sharded else 1)
        labels = (random.uniform(self.tokens) * num_ids).long().clamp(max=num_ids - 1)
        return {
            "x": random.leaf(self.tokens, self.hidden),
            "weight": random.leaf(self.vocabulary, self.hidden, std=2 * self.hidden**-0.5),
            "labels": labels.where(random.uniform(self.tokens) > _IGNORED_FRACTION, IGNORED_LABEL),
        }

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        shard = (
            VocabShard(self._unpadded_rows, self._unpadded_rows, _add_other_shards)
            if self.sharded
            else None
        )

        def call(x: Tensors) -> Tensors:
            arguments = x["x"], x["weight"], x["labels"], shard
            return {"loss": summed_cross_entropy(*arguments, kernel=kernel)}

        return call

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        logits = rounded(x["x"] @ x["weight"][: self._unpadded_rows].T)
        lse, counted = logits.logsumexp(-1), x["labels"] != IGNORED_LABEL
        labels = x["labels"] - self._unpadded_rows if self.sharded else x["labels"]
        if self.sharded:
            lse = _add_other_shards(lse)
        label_logits = logits.gather(1, labels.clamp(min=0)[:, None])[:, 0]
        # A label on another rank adds nothing to this rank's sum, but does to its gradient.
        losses = (lse - label_logits).where(labels >= 0, lse - lse.detach())
        return {"loss": losses[counted].sum()}

    def halved(self) -> Self | None:
        return replace(self, tokens=self.tokens // 2) if self.tokens > 1 else None


def _add_other_shards(log_sum_exp: Tensor) -> Tensor:
    return torch.logaddexp(log_sum_exp, torch.full_like(log_sum_exp, _OTHER_SHARDS_LSE))
