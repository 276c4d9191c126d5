"""One optimizer step: forward and backward over the micro-batches, then clip and update.

Nothing in it waits for the device. Even the decision to skip a step stays there, as a tensor.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from meshmoe.models.context import PassContext
from meshmoe.models.moe.router import Router
from meshmoe.models.mtp import MtpTargets
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.objective import Objective
from meshmoe.trainer.metrics.tally import StepSums, StepTotals, Tally
from meshmoe.trainer.optim.gradients import LossScale, clip_divisor, local_squared_norm
from meshmoe.trainer.optim.optimizer import Optimizer
from meshmoe.trainer.parallel.context.attention import local_positions
from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.parallel.pipeline.stage import MicroBatch, StepWork


def make_context(batch: Batch, **settings: Any) -> PassContext:
    """Build the context for running full sequences through an unsharded model."""
    positions = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)[None]
    return PassContext(
        positions, batch.token_mask, batch.samples, documents=batch.documents, **settings
    )


def local_micro_batch(
    model: ShardedModel, batch: Batch, forced: Mapping[int, Tensor] | None = None, **settings: Any
) -> MicroBatch:
    """Take this rank's context-parallel positions of a batch of full sequences."""
    seq_length = batch.tokens.shape[1]
    positions = local_positions(seq_length, model.meshes)

    def local(tensor: Tensor) -> Tensor:
        return tensor if len(positions) == seq_length else tensor.index_select(1, positions)

    if (targets := settings.get("mtp_targets")) is not None:
        settings["mtp_targets"] = MtpTargets(*map(local, targets))
    context = PassContext(
        positions[None],
        local(batch.token_mask),
        batch.samples,
        seq_length=seq_length,
        documents=batch.documents,
        dtype=model.dtype,
        forced_choices={layer: local(choices) for layer, choices in (forced or {}).items()},
        **settings,
    )
    return MicroBatch(local(batch.tokens), local(batch.labels), context)


@dataclass(frozen=True)
class Outcome:
    """What a step did, read back to the host. It is the same on every rank."""

    totals: StepTotals
    grad_norm: float  # before clipping
    skipped: bool
    overflowed: bool  # skipped only because the loss scale was too high
    loss_scale: float  # for the next step


class PendingOutcome(NamedTuple):
    """An `Outcome` that is still on the device."""

    sums: StepSums
    scalars: Tensor  # the four fields after `totals`

    def wait(self) -> Outcome:
        """Wait for the device, and read the outcome."""
        norm, skipped, overflowed, scale = self.scalars.tolist()
        return Outcome(self.sums.read(), norm, bool(skipped), bool(overflowed), scale)


@dataclass
class Stepper:
    """Runs the two halves of a step: `backward`, and then `update`."""

    model: ShardedModel
    objective: Objective
    optimizer: Optimizer
    loss_scale: LossScale
    max_grad_norm: float | None
    seed: int

    def backward(
        self, batches: Sequence[Batch], forced: Sequence[Mapping[int, Tensor]] | None = None
    ) -> Tally:
        """Leave the global batch's gradient, times the loss scale, in the parameters.

        `verify` passes `forced`: the reference's expert choices for each micro-batch.
        """
        model = self.model
        model.begin_step()
        counts = self.objective.count(batches)
        dist.all_reduce(counts, group=model.meshes["data"].group)
        weights = self.objective.loss_weights(counts, self.loss_scale.value)
        tally = Tally(model.meta_model.config, counts, model.router_metrics)

        def make_micro_batch(index: int) -> MicroBatch:
            return local_micro_batch(
                model,
                batches[index],
                forced[index] if forced else None,
                seed=self.seed,
                **self.objective.training_context(batches[index], weights),
            )

        work = StepWork(len(batches), make_micro_batch, weights.loss, tally.add)
        model.forward_and_backward(work)
        return tally

    def update(self, tally: Tally, lr: float) -> PendingOutcome:
        """Clip the gradient, and update the weights and the routers' buffers.

        One all-reduce carries the losses and the gradient norm, so all ranks update or all skip.
        """
        model, scale = self.model, self.loss_scale
        with record_function("optimizer"):
            sums = tally.all_reduce(local_squared_norm(model.trained, model.meshes.device))
            norm, finite_losses = sums.squared_norm.sqrt() / scale.value, sums.finite_losses()
            finite = finite_losses & norm.isfinite()
            self.optimizer.step(lr, scale.value * clip_divisor(norm, self.max_grad_norm), ~finite)
            model.free_sharded_gradients()
            for layer, router in model.routers().items():
                if list(router.buffers()) and not router.frozen:
                    _update_router_if(finite, router, *sums.of_layer(layer))
            overflowed = scale.update(finite, finite_losses & ~finite)
            return PendingOutcome(sums, torch.stack([norm, ~finite, overflowed, scale.value]))


@torch.no_grad()
def _update_router_if(
    finite: Tensor, router: Router, counts: Tensor, metrics: dict[str, Tensor]
) -> None:
    """Run `router.update`, and undo it on the device if the step is skipped.

    Each buffer keeps its storage, which the checkpoint writer refers to.
    """
    before = {name: (buffer, buffer.clone()) for name, buffer in router.named_buffers()}
    router.update(counts, metrics)
    for name, (buffer, old) in before.items():
        buffer.copy_(router.get_buffer(name).where(finite, old))
        module, _, attribute = name.rpartition(".")
        setattr(router.get_submodule(module), attribute, buffer)
