"""What a step minimises, and how it is normalised.

The loss is a sum over tokens, divided by the step's global count of labelled tokens. The routers'
auxiliary losses are divided by its global count of tokens that are not padding, and the MTP loss by
its count of MTP labels. All counts are known before the first forward pass, so gradients are plain
sums over micro-batches and ranks, and no layout needs a correction factor.

Training, the pipeline, evaluation and `verify` all get their counts and their loss from here.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshmoe.models.config import MtpConfig
from meshmoe.models.decoder import Decoder
from meshmoe.models.kernels.loss import IGNORED_LABEL
from meshmoe.models.layers.head import OutputLayer
from meshmoe.models.mtp import MtpTargets, mtp_targets
from meshmoe.trainer.data.loader import Batch


class LossWeights(NamedTuple):
    """The factors that turn one micro-batch's sums into its part of the step's scaled means."""

    loss: Tensor
    aux_loss: Tensor  # becomes `PassContext.aux_loss_scale`, which the routers multiply by
    mtp_loss: Tensor


@dataclass(frozen=True)
class Objective:
    """The language-modelling objective: the cross-entropy of each next token, and MTP's."""

    mtp: MtpConfig = field(default_factory=MtpConfig)

    def count(self, batches: Sequence[Batch]) -> Tensor:
        """Count the labelled tokens, those that are not padding, and MTP's labels: [3], int64."""
        return torch.stack([self._count(batch) for batch in batches]).sum(0)

    def _count(self, batch: Batch) -> Tensor:
        labelled, targets = (batch.labels != IGNORED_LABEL).sum(), self._mtp_targets(batch)
        ahead = labelled.new_zeros(()) if targets is None else (targets[1] != IGNORED_LABEL).sum()
        return torch.stack([labelled, batch.token_mask.sum(), ahead])

    def _mtp_targets(self, batch: Batch) -> MtpTargets | None:
        depth = self.mtp.num_layers
        return mtp_targets(batch.tokens, batch.labels, batch.documents, depth) if depth else None

    def training_context(self, batch: Batch, weights: LossWeights) -> dict[str, Any]:
        """Return the arguments of `PassContext` that make a pass over `batch` a training one."""
        return {
            "training": True,
            "aux_loss_scale": weights.aux_loss,
            "mtp_targets": self._mtp_targets(batch),
            "mtp_loss_scale": weights.mtp_loss,
        }

    def loss_weights(self, global_counts: Tensor, loss_scale: Tensor | float) -> LossWeights:
        """Divide the fp16 loss scale by the step's `count`, summed over the data-parallel ranks."""
        loss, aux_loss, mtp_loss = loss_scale / global_counts.clamp(min=1)
        return LossWeights(loss, aux_loss, mtp_loss * self.mtp.loss_weight)

    def loss(self, output: OutputLayer, hidden: Tensor, labels: Tensor) -> Tensor:
        """Turn the final hidden states [B, S, H] into this rank's term of the summed loss."""
        return output.cross_entropy(hidden, labels)

    def attach(self, stages: Iterable[Decoder]) -> None:
        """Make the head compute `loss`, so that it runs where the head's weight is gathered."""
        for stage in stages:
            if (head := stage.standard_head()) is not None:
                head.loss = self.loss
