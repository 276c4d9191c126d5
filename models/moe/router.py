"""Chooses each token's experts, and weights them."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from meshmoe.models.config import KernelsConfig, ModelConfig
from meshmoe.models.context import PassContext, RouterReport
from meshmoe.models.kernels.compiled import eager_kernel
from meshmoe.models.kernels.counter_rng import key_for, random_bits, uniform
from meshmoe.models.kernels.products import fp32_linear
from meshmoe.models.layers.parameters import SpecModule
from meshmoe.models.moe import balance, choice
from meshmoe.models.targets import instantiate

OWN_LOSS = "loss"


class Router(SpecModule):
    """A user's router overrides the methods from `logits` to `update`.

    Each sees tokens one by one, or sums over the whole step, so no layout can change its result.
    """

    metrics: tuple[str, ...] = ()  # the keys of `token_metrics`
    weight: Tensor
    bias: Tensor | None  # [E], fp32; it sways the choice, and never the weights

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.moe = moe = config.moe
        self.layer = layer
        self.kernels = KernelsConfig()
        self.pool_counts: balance.CountPool = (
            balance.per_sequence if moe.lbl_process_group == "sequence" else balance.per_micro_batch
        )
        self.declare("weight", {"choice": moe.num_experts, "hidden": config.hidden_size})
        bias = torch.zeros(moe.num_experts) if moe.router.has_bias else None
        self.register_buffer("bias", bias)

    def logits(self, x: Tensor) -> Tensor:
        """[B, S, H] -> [B, S, E]"""
        return fp32_linear(x, self.weight)

    def preference(self, scores: Tensor) -> Tensor:
        """[B, S, E] -> the same. The highest are chosen, and are then weighted by their scores."""
        return scores if self.bias is None else scores + self.bias

    def token_loss(self, x: Tensor, logits: Tensor) -> Tensor | None:
        """[B, S]. Its mean over the step's tokens is added to what is minimised."""
        return None

    def token_metrics(self, x: Tensor, logits: Tensor) -> dict[str, Tensor]:
        """Each [B, S]. Their means over the step's tokens are logged, and given to `update`."""
        return {}

    def update(self, counts: Tensor, metrics: Mapping[str, Tensor]) -> None:
        """The one place to change buffers: once a step, given its counts [E] over all ranks."""
        if self.bias is not None:  # integers keep the comparison exact
            direction = (counts.sum() - counts * len(counts)).sign()
            self.bias.add_(direction.to(self.bias), alpha=self.moe.router.bias_update_rate)

    @property
    def frozen(self) -> bool:
        """Its buffers then stay fixed too."""
        return {weight.requires_grad for weight in self.parameters()} == {False}

    @property
    def reported(self) -> tuple[str, ...]:
        """The keys of its reports' `metrics`."""
        return (*[OWN_LOSS] * (type(self).token_loss is not Router.token_loss), *self.metrics)

    def forward(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor]:
        """[B, S, H] -> expert ids (-1 where dropped) and their weights, each [B, S, K]"""
        forced = context.forced_choices.get(self.layer)
        expert_ids, weights, report = self.route(self._jittered(x, context), forced, context)
        context.reports[self.layer] = report
        return expert_ids, weights

    def route(
        self, x: Tensor, forced: Tensor | None, context: PassContext
    ) -> tuple[Tensor, Tensor, RouterReport]:
        """All that is alike in every layer, so it compiles once."""
        moe, real = self.moe, context.real
        logits = self.logits(x).float()
        if logits.shape != (wanted := (*real.shape, moe.num_experts)):
            raise TypeError(
                f"{type(self).__name__}.logits must give {wanted}, and gives {tuple(logits.shape)}"
            )
        # A user's model may put a subclass here without naming it in the config.
        if eager_kernel(self.kernels.router) == "triton" and self._is_plain():
            return self._route_fused(logits, forced, context)
        # Normalising is a softmax of the log-scores, so it holds where the scores underflow.
        scores = probabilities = self._scores(logits)
        log_scores = logits
        if moe.router.score == "sigmoid":
            log_scores = logsigmoid(logits)
            probabilities = log_scores.softmax(-1)
        choices, gap = self._choose(scores.detach(), forced, context)
        if moe.renormalizes:
            weights = log_scores.gather(-1, choices).softmax(-1)
        else:
            weights = scores.gather(-1, choices)

        expert_ids, dropped = choices, choices.new_zeros(())
        if moe.capacity_factor is not None and context.training:
            kept = choice.within_capacity(choices, scores.detach().gather(-1, choices), real, moe)
            expert_ids, dropped = choices.where(kept, -1), (~kept & real[..., None]).sum()

        counts = balance.count_choices(choices, real, moe.num_experts)
        pooled = self.pool_counts(counts) if context.training else counts
        uneven = balance.balance_loss(probabilities, pooled, real)
        large = balance.z_loss(logits, real)
        entropy = (torch.special.entr(probabilities.detach()).sum(-1) * real).sum()
        loss = moe.balance_weight * uneven + moe.z_loss_weight * large
        own = self._own_sums(x, logits, real)
        if OWN_LOSS in own:
            loss = loss + own[OWN_LOSS]
        metrics = {name: total.detach() for name, total in own.items()}
        report = RouterReport(
            choices, counts.sum(0), uneven.detach(), large.detach(), entropy, dropped, metrics, gap
        )
        weights = weights * moe.router.scale
        return expert_ids, balance.attach_loss(weights, loss * context.router_loss_scale), report

    def _is_plain(self) -> bool:
        """Whether the fused kernel computes all that this router does after its logits."""
        methods = "preference", "token_loss", "token_metrics"
        inherited = all(getattr(type(self), name) is getattr(Router, name) for name in methods)
        return inherited and self.moe.has_fused_routing

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.moe.router.score == "softmax" else logits.sigmoid()

    def _route_fused(
        self, logits: Tensor, forced: Tensor | None, context: PassContext
    ) -> tuple[Tensor, Tensor, RouterReport]:
        from meshmoe.models.kernels.triton.router import route

        gap = None
        if self.moe.router.force_balance:
            forced = self._in_turn(context)
        elif forced is not None:
            forced, gap = self._choose(self._scores(logits.detach()), forced, context)
        pool = self.pool_counts if context.training else balance.per_sequence
        weights, choices, counts, (uneven, large, entropy, dropped) = route(
            logits, context.real, self.bias, forced, context.router_loss_scale, self.moe, pool
        )
        report = RouterReport(choices, counts, uneven, large, entropy, dropped, {}, gap)
        return choices, weights, report

    def _in_turn(self, context: PassContext) -> Tensor:
        numbers = context.samples[:, None] * context.length + context.positions
        return choice.in_turn(numbers, self.moe)

    def _own_sums(self, x: Tensor, logits: Tensor, real: Tensor) -> dict[str, Tensor]:
        values = dict(self.token_metrics(x, logits))
        if values.keys() != set(self.metrics):
            raise TypeError(
                f"{type(self).__name__}.token_metrics gives {sorted(values)}, and its attribute "
                f"`metrics` names {sorted(self.metrics)}"
            )
        if (loss := self.token_loss(x, logits)) is not None:
            values[OWN_LOSS] = loss
        for name, value in values.items():
            if value.shape != real.shape:  # a mean over the batch would depend on the layout
                raise TypeError(
                    f"{type(self).__name__}'s {name} must have a value for each token, "
                    f"{tuple(real.shape)}, and has the shape {tuple(value.shape)}"
                )
        return {name: (value.float() * real).sum() for name, value in values.items()}

    def _jittered(self, x: Tensor, context: PassContext) -> Tensor:
        """Noise from the seed, sample, layer and position alone, so recompute repeats it."""
        if not (self.moe.router.jitter and context.training):
            return x
        key, hidden = key_for(context.seed, f"jitter/{self.layer}"), x.shape[-1]
        token = random_bits(key, context.samples)[:, None] + context.positions * hidden
        noise = uniform(key, token[..., None] + torch.arange(hidden, device=x.device))
        return x.float() * noise.float().mul_(self.moe.router.jitter).add_(1)

    def _choose(
        self, scores: Tensor, forced: Tensor | None, context: PassContext
    ) -> tuple[Tensor, Tensor | None]:
        if self.moe.router.force_balance:
            return self._in_turn(context), None
        scores = self.preference(scores).detach()
        if forced is not None:
            return forced, choice.replay_gap(scores, forced, self.moe)
        return choice.top_experts(scores, self.moe), None


def make_router(config: ModelConfig, layer: int) -> Router:
    return instantiate("model.moe.router", config.moe.router, Router, config, layer)
