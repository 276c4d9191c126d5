"""One optimizer step. Nothing in it waits for the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from meshmoe.models.context import PassContext
from meshmoe.models.kernels.loss import IGNORED_LABEL
from meshmoe.models.moe.router import Router
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.metrics.tally import StepSums, StepTotals, Tally
from meshmoe.trainer.optim.clip import clip_divisor, own_squared_norm
from meshmoe.trainer.optim.loss_scale import LossScale
from meshmoe.trainer.optim.optimizer import Optimizer
from meshmoe.trainer.parallel.context.attention import own_positions
from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.parallel.pipeline.stage import Pass, StepWork


def make_context(batch: Batch, **settings: Any) -> PassContext:
    positions = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)[None]
    return PassContext(positions, batch.real, batch.samples, documents=batch.documents, **settings)


def own_pass(
    model: ShardedModel, batch: Batch, forced: Mapping[int, Tensor] | None = None, **settings: Any
) -> Pass:
    """This rank's positions of a micro-batch of whole sequences."""
    length, forced = batch.tokens.shape[1], forced or {}
    positions = own_positions(length, model.meshes)

    def own(tensor: Tensor) -> Tensor:
        return tensor if len(positions) == length else tensor.index_select(1, positions)

    settings |= {"length": length, "dtype": model.dtype, "documents": batch.documents}
    settings["forced_choices"] = {layer: own(choices) for layer, choices in forced.items()}
    context = PassContext(positions[None], own(batch.real), batch.samples, **settings)
    return Pass(own(batch.tokens), own(batch.labels), context)


@torch.no_grad()
def _update_if(good: Tensor, router: Router, counts: Tensor, metrics: dict[str, Tensor]) -> None:
    """Each buffer keeps its memory, which the checkpoints' writer holds too."""
    before = {name: (buffer, buffer.clone()) for name, buffer in router.named_buffers()}
    router.update(counts, metrics)
    for name, (buffer, old) in before.items():
        buffer.copy_(router.get_buffer(name).where(good, old))
        module, _, attribute = name.rpartition(".")
        setattr(router.get_submodule(module), attribute, buffer)


@dataclass(frozen=True)
class Outcome:
    totals: StepTotals
    grad_norm: float  # before clipping
    skipped: bool
    overflowed: bool  # skipped only because the loss scale was too high
    loss_scale: float  # for the next step


class PendingOutcome(NamedTuple):
    sums: StepSums
    verdict: Tensor  # an outcome's four scalars

    def wait(self) -> Outcome:
        norm, skipped, overflowed, scale = self.verdict.tolist()
        return Outcome(self.sums.read(), norm, bool(skipped), bool(overflowed), scale)


@dataclass
class Stepper:
    model: ShardedModel
    optimizer: Optimizer
    loss_scale: LossScale
    max_grad_norm: float | None
    seed: int

    def backward(
        self, batches: Sequence[Batch], forced: Sequence[Mapping[int, Tensor]] | None = None
    ) -> Tally:
        """Leave the whole step's gradient, times the loss scale, in the parameters.

        Each token's loss is divided by the step's global count, so gradients only ever add up:
        over micro-batches, shards and replicas. `forced` holds each micro-batch's expert choices.
        """
        model = self.model
        model.begin_step()
        counts = torch.stack(
            [torch.stack([(b.labels != IGNORED_LABEL).sum(), b.real.sum()]) for b in batches]
        ).sum(0)
        dist.all_reduce(counts, group=model.meshes["data"].group)
        per_label, per_token = self.loss_scale.value / counts.clamp(min=1)
        tally = Tally(model.whole.config, counts, model.router_metrics)

        def make_pass(index: int) -> Pass:
            choices = forced[index] if forced else {}
            settings = {"training": True, "seed": self.seed, "router_loss_scale": per_token}
            return own_pass(model, batches[index], choices, **settings)

        model.forward_and_backward(StepWork(len(batches), make_pass, per_label, tally.add))
        return tally

    def update(self, tally: Tally, lr: float) -> PendingOutcome:
        """Every rank decides from the same sums, so all update or all skip."""
        with record_function("optimizer"):
            return self._update(tally, lr)

    def _update(self, tally: Tally, lr: float) -> PendingOutcome:
        model, scale = self.model, self.loss_scale
        sums = tally.over_all_ranks(own_squared_norm(model.trained, model.meshes.device))
        norm, finite_losses = sums.squared_norm.sqrt() / scale.value, sums.finite_losses()
        good = finite_losses & norm.isfinite()
        self.optimizer.step(lr, scale.value * clip_divisor(norm, self.max_grad_norm), ~good)
        model.free_sharded_gradients()
        for layer, router in model.routers().items():
            if any(True for _ in router.buffers()) and not router.frozen:
                _update_if(good, router, *sums.of_layer(layer))
        overflowed = scale.update(good, finite_losses & ~good)
        return PendingOutcome(sums, torch.stack([norm, ~good, overflowed, scale.value]))
