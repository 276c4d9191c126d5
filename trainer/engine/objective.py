"""What a step minimises, and how it is normalised.

The loss is a sum over tokens, divided by the step's global count of labelled tokens. The routers'
auxiliary losses are divided by its global count of tokens that are not padding, and the MTP loss by
its count of MTP labels. All counts are known before the first forward pass, so gradients are plain
sums over micro-batches and ranks, and no layout needs a correction factor.

DPO and distillation compare the model with a frozen one, which runs first on each micro-batch. Both
models' parts of such a loss run inside their heads, where FSDP has gathered the weight.

Training, the pipeline, evaluation and `verify` all get their counts and their loss from here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.config import MtpConfig
from meshmoe.models.context import PassContext
from meshmoe.models.kernels.loss import IGNORED_LABEL, Teacher
from meshmoe.models.layers.head import OutputLayer
from meshmoe.models.mtp import MtpTargets, mtp_targets
from meshmoe.trainer.config.fine_tuning import ObjectiveConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.data.loader import Batch


class LossWeights(NamedTuple):
    """The factors that turn one micro-batch's sums into its part of the step's scaled means."""

    loss: Tensor
    aux_loss: Tensor  # becomes `PassContext.aux_loss_scale`, which the routers multiply by
    mtp_loss: Tensor


class SequenceGroup(NamedTuple):
    """The ranks that share a sequence, by its positions or by the vocabulary."""

    size: int = 1
    all_reduce: Callable[[Tensor], Tensor] = lambda x: x  # differentiable


@dataclass
class Objective:
    """The language-modelling objective: the cross-entropy of each next token, and MTP's."""

    mtp: MtpConfig = field(default_factory=MtpConfig)
    config: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    sequence: SequenceGroup = field(default_factory=SequenceGroup)

    metrics: ClassVar[tuple[str, ...]] = ()
    """The sums that it reports in `PassContext.metrics`. They are normalised as the loss is."""

    def count(self, batches: Sequence[Batch]) -> Tensor:
        """Count the loss's terms, the tokens that are not padding, and MTP's labels: [3], int64."""
        return torch.stack([self._count(batch) for batch in batches]).sum(0)

    def _count(self, batch: Batch) -> Tensor:
        terms, targets = self._count_terms(batch), self._mtp_targets(batch)
        ahead = terms.new_zeros(()) if targets is None else (targets[1] != IGNORED_LABEL).sum()
        return torch.stack([terms, batch.token_mask.sum(), ahead])

    def _count_terms(self, batch: Batch) -> Tensor:
        return (batch.labels != IGNORED_LABEL).sum()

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

    def frozen_head(self, output: OutputLayer, hidden: Tensor, labels: Tensor) -> Tensor:
        """Compute, in the frozen model's head, what `set_loss` needs of that model."""
        raise NotImplementedError

    def set_loss(self, context: PassContext, frozen: Tensor | None) -> None:
        """Make the head return this rank's term of the summed loss. By default it does already.

        `frozen` is the result of `frozen_head`, or None on a rank without the head.
        """

    def error_gain(self, batches: Sequence[Batch]) -> float:
        """Bound the loss's rounding error, as a multiple of that of a token's log-probabilities."""
        return 1.0


class Dpo(Objective):
    """Direct preference optimisation (Rafailov et al., 2023): a mean over pairs.

    A row holds entire pairs: a chosen conversation, and then its rejected one.
    """

    metrics = "reward_margin", "reward_accuracy"

    def _count_terms(self, batch: Batch) -> Tensor:
        assert batch.documents is not None
        return ((batch.documents.positions == 0) & batch.token_mask).sum() // 2

    def frozen_head(self, output: OutputLayer, hidden: Tensor, labels: Tensor) -> Tensor:
        return output.log_probs(hidden, labels)

    def set_loss(self, context: PassContext, frozen: Tensor | None) -> None:
        if frozen is None:
            return
        assert context.documents is not None
        starts, group, metrics = context.documents.positions == 0, self.sequence, context.metrics
        document = (starts.cumsum(1) - 1).index_select(1, context.positions[0])
        slots = starts.shape[1] // 2 + 1  # a fixed shape, so the host need not count the pairs
        # Padding is one more document after the pairs, so it never completes one.
        is_pair = torch.arange(slots, device=starts.device) < starts.sum(1, keepdim=True) // 2

        def loss(output: OutputLayer, hidden: Tensor, labels: Tensor) -> Tensor:
            log_ratios = (output.log_probs(hidden, labels) - frozen).double()
            signed = log_ratios.where(document % 2 == 0, -log_ratios)
            local = signed.new_zeros(is_pair.shape).scatter_add(1, document // 2, signed)
            margins = self.config.beta * group.all_reduce(local)
            shares = is_pair.double() / group.size  # every rank of the group has every margin
            metrics["reward_margin"] = (margins.detach() * shares).sum()
            # A tie counts half, as at the start, when every margin is 0.
            metrics["reward_accuracy"] = ((margins.detach().sign() + 1) / 2 * shares).sum()
            return (-F.logsigmoid(margins) * shares).sum().float()

        context.loss = loss

    def error_gain(self, batches: Sequence[Batch]) -> float:
        labels = sum(int((batch.labels != IGNORED_LABEL).sum()) for batch in batches)
        # The slope of the log-sigmoid is about a half.
        return self.config.beta / 2 * labels / max(1, int(self.count(batches)[0]))


class Distillation(Objective):
    """Distillation from a teacher (Hinton et al., 2015), on the labelled tokens.

    The teacher gives its final hidden states, and the loss makes both models' logits by chunks.
    """

    metrics = "lm_loss", "kl_divergence"
    _head: OutputLayer | None = None

    def frozen_head(self, output: OutputLayer, hidden: Tensor, labels: Tensor) -> Tensor:
        if self._head is None:  # a copy, as FSDP frees the gathered weight
            self._head = OutputLayer(output.weight.clone(), None, False, "torch", output.softcap)
        return hidden

    def set_loss(self, context: PassContext, frozen: Tensor | None) -> None:
        if frozen is None:
            return
        assert self._head is not None
        metrics, config = context.metrics, self.config

        def report(*sums: Tensor) -> None:
            metrics.update(zip(self.metrics, sums, strict=True))

        head = self._head.weight, self._head.softcap
        teacher = Teacher(frozen.flatten(0, 1), *head, config.temperature, config.weight, report)
        context.loss = lambda output, hidden, labels: output.distillation(hidden, labels, teacher)

    def error_gain(self, batches: Sequence[Batch]) -> float:
        return max(1.0, self.config.temperature)


def make_objective(config: RunConfig, sequence: SequenceGroup | None = None) -> Objective:
    """Build the objective that the config names. By default, one process has entire sequences."""
    kind = {"lm": Objective, "dpo": Dpo, "distill": Distillation}[config.objective.kind]
    return kind(config.model.mtp, config.objective, sequence or SequenceGroup())
