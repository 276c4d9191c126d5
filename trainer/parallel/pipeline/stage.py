"""A pipeline stage: consecutive layers with the plans applied. Without a pipeline, all layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from meshmoe.models.config import Span
from meshmoe.models.context import PassContext
from meshmoe.models.decoder import Decoder
from meshmoe.models.kernels.wgrad import DeferredWgrads
from meshmoe.trainer import compat
from meshmoe.trainer.parallel.expert.overlap import run_overlapped
from meshmoe.trainer.parallel.fsdp.resident import ResidentWeights
from meshmoe.trainer.parallel.fsdp.units import Units
from meshmoe.trainer.parallel.placement import ParameterShard


class MicroBatch(NamedTuple):
    """This rank's positions of one micro-batch, as the model takes them."""

    tokens: Tensor
    labels: Tensor | None
    context: PassContext


class StepWork(NamedTuple):
    """What the engine hands the model for one step."""

    micro_batches: int
    make_micro_batch: Callable[[int], MicroBatch]
    loss_weight: Tensor  # from the objective's sum to the part of the step's scaled mean
    # Called after each forward pass with its summed loss, on the last stage, and its context.
    record: Callable[[Tensor | None, PassContext], None]
    # Called after each backward pass, with its stage and its micro-batch.
    after_backward: Callable[[Span, int], None] = lambda span, index: None


@dataclass(frozen=True)
class Stage:
    """One stage on this rank."""

    index: int
    module: Decoder
    units: Units
    resident: ResidentWeights
    shards: list[ParameterShard]
    deferred: DeferredWgrads | None  # under a schedule that runs the wgrads later
    device: torch.device

    def training_forward(self, work: StepWork, index: int, x: Tensor | None) -> Tensor:
        """Run micro-batch `index` on the previous stage's output `x`, or else on its tokens.

        The last stage returns the weighted loss to backpropagate, and the others hidden states.
        """
        tokens, labels, context = work.make_micro_batch(index)
        out = self.module(tokens if x is None else x, context, labels)
        if not self.module.span.last:
            work.record(None, context)
            return out
        work.record(out.detach(), context)
        return out * work.loss_weight

    def overlap(
        self, forward: Callable[[], Tensor], backward: Callable[[], object], other: "Stage"
    ) -> Tensor:
        """Run a forward pass of this stage in turns with a backward pass of the `other`."""
        shared = self.units.by_name.values() if other is self else ()
        return run_overlapped(forward, backward, self.device, compat.FsdpPasses(shared).switch)
