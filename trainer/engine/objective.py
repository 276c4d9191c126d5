"""What a step minimises, and how it is normalised.

The loss is a sum over tokens, divided by the step's global count of labelled tokens. The routers'
auxiliary losses are divided by its global count of tokens that are not padding. Both counts are
known before the first forward pass, so gradients are plain sums over micro-batches and ranks, and
no layout needs a correction factor.

Training, the pipeline, evaluation and `verify` all get their counts and their loss from here.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshmoe.models.decoder import Decoder
from meshmoe.models.kernels.loss import IGNORED_LABEL
from meshmoe.models.layers.head import OutputLayer
from meshmoe.trainer.data.loader import Batch


class LossWeights(NamedTuple):
    """The factors that turn one micro-batch's sums into its part of the step's scaled means."""

    loss: Tensor
    aux_loss: Tensor  # becomes `PassContext.aux_loss_scale`, which the routers multiply by


class Objective:
    """The language-modelling objective: the cross-entropy of each next token."""

    def count(self, batches: Sequence[Batch]) -> Tensor:
        """Count the labelled tokens, and the tokens that are not padding: [2], int64."""
        counts = [
            torch.stack([(batch.labels != IGNORED_LABEL).sum(), batch.token_mask.sum()])
            for batch in batches
        ]
        return torch.stack(counts).sum(0)

    def loss_weights(self, global_counts: Tensor, loss_scale: Tensor) -> LossWeights:
        """Divide the fp16 loss scale by the step's `count`, summed over the data-parallel ranks."""
        return LossWeights(*(loss_scale / global_counts.clamp(min=1)))

    def loss(self, output: OutputLayer, hidden: Tensor, labels: Tensor) -> Tensor:
        """Turn the final hidden states [B, S, H] into this rank's term of the summed loss."""
        return output.cross_entropy(hidden, labels)

    def attach(self, stages: Iterable[Decoder]) -> None:
        """Make the head compute `loss`, so that it runs where the head's weight is gathered."""
        for stage in stages:
            if (head := stage.standard_head()) is not None:
                head.loss = self.loss
