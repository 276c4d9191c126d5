"""One optimizer step: forward and backward over the micro-batches, then clip and update.

Nothing in it waits for the device. Even the decision to skip a step stays there, as a tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from meshmoe.models.moe.router import Router
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.frozen import FrozenModel, FrozenWork
from meshmoe.trainer.engine.micro_batch import Choices, local_micro_batch
from meshmoe.trainer.engine.objective import Objective
from meshmoe.trainer.metrics.tally import StepSums, StepTotals, Tally
from meshmoe.trainer.optim.gradients import LossScale, clip_divisor, local_squared_norm
from meshmoe.trainer.optim.optimizer import Optimizer
from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.parallel.pipeline.stage import MicroBatch, StepWork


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
    frozen: FrozenModel | None = None  # the objective's reference or teacher

    def backward(
        self,
        batches: Sequence[Batch],
        forced: Sequence[Choices] | None = None,
        frozen_forced: Sequence[Choices] | None = None,
    ) -> Tally:
        """Leave the global batch's gradient, times the loss scale, in the parameters.

        `verify` forces the expert choices of each micro-batch, in the model and in the frozen one.
        """
        model, objective = self.model, self.objective
        if self.frozen is None:
            model.begin_step()  # its all-gathers overlap the counting
        counts = objective.count(batches)
        dist.all_reduce(counts, group=model.meshes["data"].group)
        weights = objective.loss_weights(counts, self.loss_scale.value)
        tally = Tally(model.meta_model.config, counts, model.router_metrics, objective.metrics)
        frozen = None
        if self.frozen is not None:
            head = objective.frozen_head
            frozen = self.frozen.outputs(FrozenWork(batches, head, frozen_forced, tally.add_replay))
            model.begin_step()  # only now, as DPO's reference swaps its weights in and out

        def make_micro_batch(index: int) -> MicroBatch:
            batch = local_micro_batch(
                model,
                batches[index],
                forced[index] if forced else None,
                seed=self.seed,
                **objective.training_context(batches[index], weights),
            )
            objective.set_loss(batch.context, frozen(index) if frozen else None)
            return batch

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
