"""One optimizer step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from models.context import PassContext
from models.kernels.loss import IGNORED_LABEL
from trainer.data.loader import Batch
from trainer.metrics.tally import StepTotals, Tally
from trainer.optim.clip import own_squared_norm, unscale_and_clip
from trainer.optim.loss_scale import LossScale
from trainer.parallel.apply import ShardedModel


def make_context(batch: Batch, **settings: Any) -> PassContext:
    positions = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)[None]
    return PassContext(positions, batch.real, batch.samples, **settings)


@dataclass(frozen=True)
class Outcome:
    totals: StepTotals
    grad_norm: float  # before clipping
    skipped: bool
    overflowed: bool  # skipped only because the loss scale was too high


@dataclass
class Stepper:
    model: ShardedModel
    optimizer: torch.optim.Optimizer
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
        counts = torch.stack(
            [torch.stack([(b.labels != IGNORED_LABEL).sum(), b.real.sum()]) for b in batches]
        ).sum(0)
        dist.all_reduce(counts, group=model.meshes["data"].group)
        per_label, per_token = self.loss_scale.value / counts.clamp(min=1)
        tally = Tally(model.module.config, counts)
        for index, batch in enumerate(batches):
            model.units.begin_micro_batch(last=index == len(batches) - 1)
            context = make_context(
                batch,
                training=True,
                seed=self.seed,
                dtype=model.dtype,
                router_loss_scale=per_token,
                forced_choices=forced[index] if forced else None,
            )
            loss = model.module(batch.tokens, context, batch.labels)
            tally.add(loss.detach(), context.reports)
            (loss * per_label).backward()
        model.reduce_ignored_gradients()
        return tally

    def update(self, tally: Tally, lr: float) -> Outcome:
        """Every rank decides from the same sums, so all update or all skip."""
        shards, scale = self.model.shards, self.loss_scale
        totals = tally.over_all_ranks(own_squared_norm(shards, self.model.meshes.device))
        norm = math.sqrt(totals.squared_norm) / scale.value
        finite_loss = math.isfinite(totals.loss + totals.balance_loss + totals.z_loss)
        skipped = not (finite_loss and math.isfinite(norm))
        if not skipped:
            unscale_and_clip(shards, norm, self.max_grad_norm, scale.value)
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
            scale.advance()
            routers = self.model.module.routers().values()
            for router, counts in zip(routers, totals.load.counts, strict=True):
                router.rebalance(counts)
        self.optimizer.zero_grad()
        return Outcome(totals, norm, skipped, skipped and finite_loss and scale.back_off())
