"""Measures what rounding alone does: the reference in low precision, against itself in fp32."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional as F

from meshmoe.models.attention.base import Attention
from meshmoe.models.context import PassContext
from meshmoe.models.decoder import Decoder
from meshmoe.models.fp8 import use_fp8
from meshmoe.models.kernels.fp8.cast import Fp8Cast
from meshmoe.models.layers.module import style_of
from meshmoe.models.moe.layer import Experts
from meshmoe.models.moe.router import Router
from meshmoe.models.vision.attention import VisionAttention
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.loader import Batch
from meshmoe.trainer.engine.micro_batch import Choices, make_context
from meshmoe.trainer.engine.objective import Dpo, Objective, make_objective
from meshmoe.trainer.parallel.fsdp.units import DTYPES
from meshmoe.trainer.parallel.plans import select_fp8
from meshmoe.trainer.verify.reference import clear_gradients
from meshmoe.trainer.verify.rounded_attention import rounded_attention, rounded_vision_attention


@dataclass(frozen=True)
class ForwardRounding:
    """How far low precision moves the forward pass from fp32."""

    loss: float  # the mean absolute error of a token's loss
    router_logits: float  # the mean over tokens of each one's largest error, in the worst layer
    router_scores: float  # the largest error


@contextlib.contextmanager
def _without_low_precision_kernels(model: Decoder) -> Iterator[None]:
    """Keep attention and the router's matmul off the kernels that are being judged."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, Attention):
                undo.callback(setattr, module, "core", module.core)
                module.core = rounded_attention
            elif isinstance(module, VisionAttention):
                undo.callback(setattr, module, "core", module.core)
                module.core = rounded_vision_attention
            elif isinstance(module, Router) and type(module).logits is Router.logits:
                undo.callback(delattr, module, "logits")
                module.logits = _fp32_logits(module)  # type: ignore[method-assign]
        yield


@contextlib.contextmanager
def _in_emulated_fp8(model: Decoder) -> Iterator[None]:
    """Apply the model's `fc_type` for one forward pass. Its backward pass keeps the matmuls."""
    names = select_fp8(model, model.config)
    with contextlib.ExitStack() as undo:
        for module in map(model.get_submodule, names):
            for key in {"matmul", "out_matmul"} & vars(module).keys():
                undo.callback(setattr, module, key, getattr(module, key))
            if isinstance(module, Experts):
                undo.callback(setattr, module.dispatcher, "fp8", None)
        use_fp8(model, names, Fp8Cast(model.config.fp8.recipe == "blockwise"))
        yield


def _fp32_logits(router: Router) -> Any:
    return lambda x: F.linear(x.float(), router.weight, router.logit_bias)


class RoundedReference:
    """Runs the reference's model in the job's lowest precision, with its expert choices forced."""

    def __init__(self, model: Decoder, job: Job, frozen: Decoder | None = None) -> None:
        """`frozen` is DPO's reference, or the teacher."""
        self._model, self._frozen, self._seed = model, frozen, job.config.seed
        self._objective = make_objective(job.config)
        self._dtype = DTYPES[job.lowest_precision]
        self._reduce_dtype = DTYPES[job.config.fsdp_plan.reduce_dtype]
        if job.config.optimizer.master_dtype == "bf16":  # gradients accumulate in it too
            self._reduce_dtype = torch.bfloat16

    @torch.no_grad()
    def round_weights(self) -> None:
        """Make the weights exact in low precision, so that casting them adds to no bound."""
        for weight in filter(torch.is_floating_point, self._model.parameters()):
            weight.copy_(weight.to(self._dtype))

    def _context(self, batch: Batch, **settings: Any) -> PassContext:
        return make_context(batch, seed=self._seed, dtype=self._dtype, **settings)

    def _run(
        self, model: Decoder, batch: Batch, context: PassContext, labels: Tensor | None
    ) -> Tensor:
        # As in training, a module gets its weights in low precision. A lookup and a router do not.
        weights = {
            name: weight.to(self._dtype)
            for name, weight in model.named_parameters()
            if (owner := model.get_submodule(name.rpartition(".")[0])) is not model.embed
            and not style_of(owner).fp32_weights
            and weight.is_floating_point()
        }
        with _without_low_precision_kernels(model), _in_emulated_fp8(model):
            return functional_call(model, weights, (batch.tokens, context, labels))

    def gradient_errors(
        self,
        batches: Sequence[Batch],
        choices: Sequence[Choices],
        frozen_choices: Sequence[Choices],
        loss_scale: float,
    ) -> dict[str, float]:
        """Return each gradient's distance from the fp32 one, which the model holds and keeps."""
        errors = self._errors(self._objective, batches, choices, frozen_choices, loss_scale)
        if not isinstance(self._objective, Dpo):
            return errors
        # The two sides of a pair share a prefix. Here they round alike, so their errors cancel, but
        # a collective or a kernel may round by position. So measure them with one sign too.
        unsigned = self._language_loss_errors(batches, choices, loss_scale)
        gain = self._objective.error_gain(batches)
        return {name: max(error, gain * unsigned[name]) for name, error in errors.items()}

    def _language_loss_errors(
        self, batches: Sequence[Batch], choices: Sequence[Choices], loss_scale: float
    ) -> dict[str, float]:
        kept, objective = [weight.grad for weight in self._model.parameters()], Objective()
        weights = objective.loss_weights(objective.count(batches), 1.0)
        clear_gradients(self._model)
        for batch, forced in zip(batches, choices, strict=True):
            settings = objective.training_context(batch, weights)
            context = make_context(batch, seed=self._seed, forced_choices=forced, **settings)
            (self._model(batch.tokens, context, batch.labels) * weights.loss).backward()
        errors = self._errors(objective, batches, choices, None, loss_scale)
        for weight, grad in zip(self._model.parameters(), kept, strict=True):
            weight.grad = grad
        return errors

    def _errors(
        self,
        objective: Objective,
        batches: Sequence[Batch],
        choices: Sequence[Choices],
        frozen_choices: Sequence[Choices] | None,
        loss_scale: float,
    ) -> dict[str, float]:
        exact = {n: w.grad for n, w in self._model.named_parameters() if w.grad is not None}
        trained = {name: self._model.get_parameter(name) for name in exact}
        weights = objective.loss_weights(objective.count(batches), loss_scale)
        clear_gradients(self._model)
        for index, (batch, forced) in enumerate(zip(batches, choices, strict=True)):
            settings = objective.training_context(batch, weights)
            context = self._context(batch, forced_choices=forced, **settings)
            if self._frozen is not None and frozen_choices is not None:
                head = objective.frozen_head
                frozen = self._context(batch, forced_choices=frozen_choices[index], loss=head)
                with torch.no_grad():
                    output = self._run(self._frozen, batch, frozen, batch.labels)
                objective.set_loss(context, output)
            loss = self._run(self._model, batch, context, batch.labels)
            (loss * weights.loss).backward()
            for weight in trained.values():
                if weight.grad is not None and self._reduce_dtype != torch.float32:
                    weight.grad.copy_(weight.grad.to(self._reduce_dtype))
        errors = {}
        for name, weight in trained.items():
            assert weight.grad is not None
            error = weight.grad.div_(loss_scale) - exact[name]
            errors[name] = float(torch.linalg.vector_norm(error, dtype=torch.float64))
            weight.grad = exact[name]
        return errors

    def forward_errors(self, batch: Batch, forced: Choices) -> ForwardRounding:
        """Measure the forward errors token by token, since in a mean they can cancel by chance."""
        weights = self._objective.loss_weights(self._objective.count([batch]), 1.0)
        settings = self._objective.training_context(batch, weights)
        return self._forward_errors(self._model, batch, forced_choices=forced, **settings)

    def with_frozen_errors(
        self, own: ForwardRounding, batches: Sequence[Batch], forced: Choices
    ) -> ForwardRounding:
        """Widen the model's `own` errors to those of an objective that has a frozen model too."""
        assert self._frozen is not None
        frozen = self._forward_errors(self._frozen, batches[0], forced_choices=forced)
        loss = (own.loss + frozen.loss) * self._objective.error_gain(batches)
        return ForwardRounding(
            loss, own.router_logits, max(own.router_scores, frozen.router_scores)
        )

    @torch.no_grad()
    def _forward_errors(self, model: Decoder, batch: Batch, **settings: Any) -> ForwardRounding:
        labels = batch.labels.clamp(min=0).flatten()
        logits: dict[int, list[Tensor]] = {layer: [] for layer in model.routers()}

        def keep(router: Router, inputs: tuple[Any, ...]) -> None:
            logits[router.layer].append(router.logits(inputs[0]).float())

        def token_losses(out: Tensor) -> Tensor:
            return F.cross_entropy(out.flatten(0, 1), labels, reduction="none")

        with contextlib.ExitStack() as hooks:
            for router in model.routers().values():
                hooks.enter_context(router.register_forward_pre_hook(keep))
            context = make_context(batch, seed=self._seed, **settings)
            exact = token_losses(model(batch.tokens, context))
            rounded = token_losses(self._run(model, batch, self._context(batch, **settings), None))
        of_logits, of_scores = [0.0], [0.0]
        for layer, router in model.routers().items():
            softmax, both = router.moe.router.score == "softmax", logits[layer]
            scores = [router.preference(x.softmax(-1) if softmax else x.sigmoid()) for x in both]
            of_logits.append(float((both[-1] - both[0]).abs().amax(-1).mean()))
            # A preference may be -inf on both sides.
            of_scores.append(float((scores[-1] - scores[0]).nan_to_num(0).abs().max()))
        return ForwardRounding(
            float((rounded - exact).abs().mean()), max(of_logits), max(of_scores)
        )
