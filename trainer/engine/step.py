"""One optimizer step: forward and backward over the micro-batches, then clip and update.

Nothing in it waits for the device. Even the decision to skip a step stays there, as a tensor.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from meshmoe.models.moe.router import Router
from meshmoe.models.vision.encoder import is_vision
from meshmoe.trainer.data.images import ImageRef
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.frozen import FrozenModel, FrozenWork, InitialModel
from meshmoe.trainer.engine.micro_batch import Choices, local_micro_batch
from meshmoe.trainer.engine.objective import Objective
from meshmoe.trainer.metrics.parts import PartTotals, PendingParts
from meshmoe.trainer.metrics.tally import StepSums, StepTotals, Tally
from meshmoe.trainer.optim.gradients import LossScale, clip_divisor, local_squared_norm
from meshmoe.trainer.optim.optimizer import Optimizer
from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.parallel.pipeline.stage import MicroBatch, StepWork
from meshmoe.trainer.parallel.stopwatch import Stopwatch
from meshmoe.trainer.parallel.vision.encoder import LoadedImages


class StepImages(NamedTuple):
    """This rank's part in a global batch's images, for each model that has a vision encoder."""

    model: LoadedImages | None = None
    frozen: LoadedImages | None = None


NO_IMAGES = StepImages()


@dataclass(frozen=True)
class Outcome:
    """What a step did, read back to the host. It is the same on every rank."""

    totals: StepTotals
    grad_norm: float  # before clipping
    skipped: bool
    overflowed: bool  # skipped only because the loss scale was too high
    loss_scale: float  # for the next step
    parts: PartTotals | None = None  # of a vision-language model


class PendingOutcome(NamedTuple):
    """An `Outcome` that is still on the device."""

    sums: StepSums
    scalars: Tensor  # the four fields after `totals`
    parts: PendingParts | None

    def wait(self) -> Outcome:
        """Wait for the device, and read the outcome. With `parts`, this is a collective."""
        norm, skipped, overflowed, scale = self.scalars.tolist()
        parts = None if self.parts is None else self.parts.read()
        return Outcome(self.sums.read(), norm, bool(skipped), bool(overflowed), scale, parts)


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

    def prefetch_images(self, images: Sequence[ImageRef], batch_size: int | None = None) -> None:
        """Start to fetch the remote images that `load_images` decodes on this rank."""
        if not any(image.store.is_remote for image in images):
            return
        models = [self.model]
        if self.frozen is not None and not isinstance(self.frozen, InitialModel):
            models.append(self.frozen.model)
        for model in models:
            for index in model.vision.local_images(images, batch_size) if model.vision else []:
                images[index].store.prefetch(images[index].number)

    def load_images(
        self,
        images: Sequence[ImageRef],
        move: Callable[[Tensor], Tensor],
        batch_size: int | None = None,
    ) -> StepImages:
        """Decode this rank's part of a global batch's images. It does not communicate.

        `batch_size` is by default `train.global_batch_size`.
        """

        def load(model: ShardedModel) -> LoadedImages | None:
            return None if model.vision is None else model.vision.load(images, move, batch_size)

        own = load(self.model)
        if isinstance(self.frozen, InitialModel):
            # DPO's reference shares a frozen encoder's outputs only if it has the same weights.
            differs = own is not None and any(map(is_vision, self.frozen.tensors))
            return StepImages(own, copy.copy(own) if differs else own)
        if self.frozen is None:
            return StepImages(own)
        return StepImages(own, load(self.frozen.model))

    def backward(
        self,
        batches: Sequence[Batch],
        forced: Sequence[Choices] | None = None,
        frozen_forced: Sequence[Choices] | None = None,
        images: StepImages = NO_IMAGES,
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
            inputs = batches, images.frozen, objective.frozen_head, frozen_forced
            frozen = self.frozen.outputs(FrozenWork(*inputs, tally.add_replay))
            model.begin_step()  # only now, as DPO's reference swaps its weights in and out

        def make_micro_batch(index: int) -> MicroBatch:
            batch = local_micro_batch(
                model,
                batches[index],
                forced[index] if forced else None,
                seed=self.seed,
                image_features=features.of(index),
                **objective.training_context(batches[index], weights),
            )
            objective.set_loss(batch.context, frozen(index) if frozen else None)
            return batch

        timed: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if images.model is not None:
            stopwatch = Stopwatch(model.meshes.device)
            timed, tally.parts = stopwatch.running(), PendingParts(model, images.model, stopwatch)
        with model.training_on(images.model) as features, timed:
            callbacks = tally.add, features.after_backward
            model.forward_and_backward(
                StepWork(len(batches), make_micro_batch, weights.loss, *callbacks)
            )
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
            scalars = torch.stack([norm, ~finite, overflowed, scale.value])
            return PendingOutcome(sums, scalars, tally.parts)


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
