"""The single-process reference that layouts are compared with.

It runs the unsharded model with the reference backend, and torch's own clipping and optimizers. Of
the trainer it uses only the objective's counts and loss: no sharding, dispatch or update code.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshmoe.models.build import unsharded_model
from meshmoe.models.decoder import Decoder
from meshmoe.models.moe.backends import reference
from meshmoe.models.moe.layer import Experts
from meshmoe.models.moe.router import Router
from meshmoe.trainer.config.job import TeacherModel
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.teacher import teacher_config
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.micro_batch import make_context
from meshmoe.trainer.engine.objective import make_objective
from meshmoe.trainer.errors import unused_parameter
from meshmoe.trainer.parallel.blueprint import Blueprint
from meshmoe.trainer.pretrained.initial import initial_weights
from meshmoe.trainer.pretrained.source import WeightSource, load_unsharded
from meshmoe.trainer.pretrained.teacher import teacher_source
from meshmoe.trainer.verify.optimizers import reference_optimizers
from meshmoe.trainer.verify.storage import StorageRounding


@dataclass(frozen=True)
class ReferenceStep:
    """What the reference's forward and backward passes of one step gave."""

    losses: dict[str, float]
    grad_norm: float
    choices: dict[int, Tensor]  # layer -> [global batch, S, K], on the host
    counts: dict[int, Tensor]  # layer -> [E], without padding
    metrics: dict[int, dict[str, float]]  # by layer, the means that a user's router reports
    frozen_choices: dict[int, Tensor]  # like `choices`, those of DPO's reference or the teacher
    first_sample: int  # the position in the run of the global batch's first row


def _reference_model(
    config: RunConfig, device: torch.device, source: WeightSource | None, images: bool = True
) -> Decoder:
    adapt = Blueprint(config, images=images).adapt
    model = unsharded_model(config.model, device, config.seed, adapt=adapt)
    model.always_backward = bool(config.model.vision)  # text alone may reach no trained weight
    if source is not None:
        load_unsharded(model, source)
    for module in model.modules():
        if isinstance(module, Experts):
            module.backend = reference
    return model


def clear_gradients(model: Decoder) -> None:
    """Drop the gradients. A vision encoder's become zeros, which a step without images leaves."""
    model.zero_grad()
    for weight in [] if model.vision is None else model.vision.parameters():
        if weight.requires_grad:
            weight.grad = torch.zeros_like(weight)


class Reference:
    """An fp32 model with its optimizers, on one device."""

    def __init__(
        self,
        config: RunConfig,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        teacher: TeacherModel | None = None,
        trains_on_images: bool = True,
    ) -> None:
        """`dtype` is the low precision whose rounding error `update` reports."""
        self._config = config
        self.model = _reference_model(
            config, device, initial_weights(config).source, trains_on_images
        )
        self._objective = make_objective(config)
        self.frozen = copy.deepcopy(self.model) if config.objective.kind == "dpo" else None
        if teacher is not None:
            frozen = teacher_config(config, teacher.model)
            self.frozen = _reference_model(frozen, device, teacher_source(teacher))
        self._optimizers = reference_optimizers(self.model, config.optimizer, dtype)
        self.storage = StorageRounding(config.optimizer, config.seed)

    def backward(self, batches: Sequence[Batch]) -> ReferenceStep:
        """Compute the gradient of the global batch."""
        totals = self._objective.count(batches).clamp(min=1)
        labelled, tokens, mtp_labels = totals.tolist()
        weights = self._objective.loss_weights(totals, 1.0)
        losses = dict.fromkeys(["loss", "balance_loss", "z_loss"], 0.0)
        choices: dict[int, list[Tensor]] = {}
        frozen_choices: dict[int, list[Tensor]] = {}
        metrics: dict[int, Counter[str]] = {layer: Counter() for layer in self.model.routers()}
        clear_gradients(self.model)
        for batch in batches:
            settings = self._objective.training_context(batch, weights)
            context = make_context(batch, seed=self._config.seed, **settings)
            if self.frozen is not None:
                frozen = make_context(batch, loss=self._objective.frozen_head)
                with torch.no_grad():
                    output = self.frozen(batch.tokens, frozen, batch.labels)
                self._objective.set_loss(context, output)
                for layer, report in frozen.reports.items():
                    frozen_choices.setdefault(layer, []).append(report.choices.cpu())
            loss = self.model(batch.tokens, context, batch.labels) / labelled
            loss.backward()
            losses["loss"] += loss.item()
            if context.mtp_loss is not None:
                mtp_loss = context.mtp_loss.item() / mtp_labels
                losses["mtp_loss"] = losses.get("mtp_loss", 0.0) + mtp_loss
            for layer, report in context.reports.items():
                losses["balance_loss"] += report.balance_loss.item() / tokens / len(context.reports)
                losses["z_loss"] += report.z_loss.item() / tokens / len(context.reports)
                metrics[layer].update({n: v.item() / tokens for n, v in report.metrics.items()})
                choices.setdefault(layer, []).append(report.choices.cpu())
        for name, weight in self.model.named_parameters():
            if weight.requires_grad and weight.grad is None:
                raise unused_parameter(name)
            if weight.grad is not None and self._config.optimizer.master_dtype == "bf16":
                weight.grad.copy_(weight.grad.bfloat16())
        squares = sum(grad.double().square().sum().item() for grad in self.gradients().values())
        ids = {layer: torch.cat(parts) for layer, parts in choices.items()}
        token_mask = torch.cat([batch.token_mask for batch in batches]).cpu()
        moe = self._config.model.moe
        chosen = {layer: one[token_mask][:, : moe.top_k].flatten() for layer, one in ids.items()}
        counts = {layer: one.bincount(minlength=moe.num_experts) for layer, one in chosen.items()}
        means: dict[int, dict[str, float]] = {
            layer: dict(values) for layer, values in metrics.items()
        }
        frozen_ids = {layer: torch.cat(parts) for layer, parts in frozen_choices.items()}
        first = int(batches[0].samples[0])
        return ReferenceStep(losses, squares**0.5, ids, counts, means, frozen_ids, first)

    def update(self, lr: float, step: ReferenceStep) -> dict[str, float]:
        """Step the optimizers. Return how far low precision would move each of Muon's updates."""
        if (limit := self._config.train.max_grad_norm) is not None:
            weights = list(self.model.parameters())
            torch.nn.utils.clip_grads_with_norm_(weights, limit, torch.tensor(step.grad_norm))
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_ratio"]
            optimizer.step()
        moe = self._config.model.moe
        for layer, router in self.model.routers().items():
            if router.frozen:
                continue
            if type(router).update is not Router.update:
                device = next(self.model.parameters()).device
                means = {n: torch.tensor(v, device=device) for n, v in step.metrics[layer].items()}
                with torch.no_grad():
                    router.update(step.counts[layer].to(device), means)
            elif router.bias is not None:
                counts = step.counts[layer].double()
                direction = (counts.mean() - counts).sign().to(router.bias)
                router.bias += moe.router.bias_update_rate * direction
        muon_errors = self.states("rounding")
        self._round_as_stored(muon_errors)
        return muon_errors

    def _round_as_stored(self, muon_errors: dict[str, float]) -> None:
        config = self._config.optimizer
        self.storage.updates += 1
        if config.master_dtype == "bf16":
            for name in self.gradients():
                weight, error = self.model.get_parameter(name), muon_errors.get(name, 0.0)
                self.storage.round(weight, name, "weight", error)
        if config.state_dtype != "fp32":
            for role in ("exp_avg", "exp_avg_sq", *(["momentum"] if config.momentum else [])):
                for name, state in self.states(role).items():
                    self.storage.round(state, name, role)

    def states(self, role: str) -> dict[str, Any]:
        """Return one entry of the optimizers' state, by the name of each parameter that has it."""
        return {
            name: state[key]
            for optimizer in self._optimizers
            for name, weight in self.model.named_parameters()
            for key in (role, f"{role}_buffer")  # SGD's name for its momentum
            if key in (state := optimizer.state.get(weight, {}))
        }

    def weights(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self.model.named_parameters()}

    def gradients(self) -> dict[str, Tensor]:
        named = self.model.named_parameters()
        return {name: weight.grad for name, weight in named if weight.grad is not None}
