"""The router: chooses each token's top-k experts, weights them, and adds the auxiliary losses.

It covers softmax and sigmoid scores, and balancing by a loss or by a bias (Wang et al., 2024,
"Auxiliary-Loss-Free Load Balancing Strategy for Mixture-of-Experts").
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from meshmoe.models.config import KernelsConfig, ModelConfig
from meshmoe.models.context import PassContext, RouterReport
from meshmoe.models.kernels.compiled import eager_kernel
from meshmoe.models.kernels.counter_rng import key_for, random_bits, uniform
from meshmoe.models.kernels.matmul import fp32_linear
from meshmoe.models.layers.module import CompileRegion, Module, ParallelStyle
from meshmoe.models.moe import aux_loss, top_k
from meshmoe.models.targets import instantiate

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime

CUSTOM_LOSS = "loss"  # the metric under which `token_loss` is reported


class Router(Module):
    """A top-k router. A custom one overrides the methods from `logits` to `update`.

    Each of those sees tokens one by one, or sums over the global step, so no layout can change its
    result.
    """

    parallel_style = ParallelStyle(
        compile=CompileRegion("route"), fp32_weights=True, fp32_output=True
    )
    metrics: tuple[str, ...] = ()  # the keys of `token_metrics`
    weight: Tensor
    bias: Tensor | None  # [E], fp32. It affects the top-k, and never the routing weights.
    logit_bias: Tensor | None  # [E]. It is trained, and affects both.
    expert_scale: Tensor | None  # [E]

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.moe = moe = config.moe
        self.layer = layer
        self.kernels = KernelsConfig()
        self.pool_counts: aux_loss.CountPool = aux_loss.per_micro_batch
        if moe.lbl_process_group == "sequence":
            self.pool_counts = aux_loss.per_sequence
        self.declare("weight", {"choice": moe.num_experts, "hidden": config.hidden_size})
        bias = torch.zeros(moe.num_experts) if moe.router.has_bias else None
        self.register_buffer("bias", bias)
        self.register_parameter("logit_bias", None)
        self.register_parameter("expert_scale", None)
        if moe.router.logit_bias:
            self.declare("logit_bias", {"choice": moe.num_experts}, constant=0.0)
        if moe.router.expert_scale:
            self.declare("expert_scale", {"choice": moe.num_experts}, constant=1.0, decays=False)

    def logits(self, x: Tensor) -> Tensor:
        """Compute the router logits: [B, S, H] -> [B, S, E]."""
        logits = fp32_linear(x, self.weight)
        return logits if self.logit_bias is None else logits + self.logit_bias.float()

    def preference(self, scores: Tensor) -> Tensor:
        """Return what the top-k ranks, [B, S, E]. The routing weights still come from `scores`."""
        return scores if self.bias is None else scores + self.bias

    def token_loss(self, x: Tensor, logits: Tensor) -> Tensor | None:
        """Return a custom auxiliary loss [B, S], whose mean over the step's tokens is minimised."""
        return None

    def token_metrics(self, x: Tensor, logits: Tensor) -> dict[str, Tensor]:
        """Return metrics, each [B, S]. Their means over the step are logged and go to `update`."""
        return {}

    def update(self, counts: Tensor, metrics: Mapping[str, Tensor]) -> None:
        """Update the buffers once a step, from its global tokens per expert [E].

        The default raises the bias of the experts below the mean load, and lowers that of the rest.
        """
        if self.bias is not None:  # integers keep the comparison exact
            direction = (counts.sum() - counts * len(counts)).sign()
            self.bias.add_(direction.to(self.bias), alpha=self.moe.router.bias_update_rate)

    def bind_runtime(self, runtime: "Runtime") -> None:
        if runtime.pool_counts is not None:
            self.pool_counts = runtime.pool_counts

    @property
    def frozen(self) -> bool:
        """Whether none of its parameters is trained. Its buffers then stay fixed too."""
        return {weight.requires_grad for weight in self.parameters()} == {False}

    @property
    def reported(self) -> tuple[str, ...]:
        """The keys of its reports' `metrics`."""
        if type(self).token_loss is Router.token_loss:
            return tuple(self.metrics)
        return CUSTOM_LOSS, *self.metrics

    def forward(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor]:
        """Map [B, S, H] to expert ids (-1 where dropped) and routing weights, each [B, S, K]."""
        forced = context.forced_choices.get(self.layer)
        expert_ids, weights, report = self.route(self._jittered(x, context), forced, context)
        context.reports[self.layer] = report
        if self.expert_scale is not None:  # gathered by token, so its gradient needs no atomics
            scales = self.expert_scale.float().expand(*weights.shape[:2], -1)
            weights = weights * scales.gather(-1, report.choices[..., : self.moe.top_k])
        return expert_ids, weights

    def route(
        self, x: Tensor, forced: Tensor | None, context: PassContext
    ) -> tuple[Tensor, Tensor, RouterReport]:
        """Route the tokens. It does not read the layer's number, so it compiles once for all."""
        moe, mask = self.moe, context.token_mask
        logits = self.logits(x).float()
        if logits.shape != (wanted := (*mask.shape, moe.num_experts)):
            raise TypeError(
                f"{type(self).__name__}.logits must give {wanted}, and gives {tuple(logits.shape)}"
            )
        if eager_kernel(self.kernels.router) == "triton" and self._can_fuse():
            # One kernel does all that follows, with the same coefficients and `aux_loss_scale`.
            return self._route_fused(logits, forced, context)

        # Normalising is a softmax of the log-scores, which holds even where the scores underflow.
        scores = probabilities = self._scores(logits)
        log_scores = logits
        if moe.router.score == "sigmoid":
            log_scores = logsigmoid(logits)
            probabilities = log_scores.softmax(-1)
        forced_ids = None if forced is None else forced[..., : moe.top_k]
        choices, gap = self._choose(scores.detach(), forced_ids, context)
        decisions = choices
        if moe.router.sparsemixer is not None:
            masks = None if forced is None else forced[..., moe.top_k :].bool()
            weights, masks = _sparsemixer_weights(logits, choices, moe.router.sparsemixer, masks)
            decisions = torch.cat([choices, masks], -1)
        elif moe.renormalizes:
            weights = log_scores.gather(-1, choices).softmax(-1)
        else:
            weights = scores.gather(-1, choices)

        expert_ids, dropped = choices, choices.new_zeros(())
        if moe.capacity_factor is not None and context.training:
            kept = top_k.within_capacity(choices, scores.detach().gather(-1, choices), mask, moe)
            expert_ids, dropped = choices.where(kept, -1), (~kept & mask[..., None]).sum()

        counts = aux_loss.tokens_per_expert(choices, mask, moe.num_experts)
        pooled_counts = self.pool_counts(counts) if context.training else counts
        balance_loss = aux_loss.balance_loss(probabilities, pooled_counts, mask)
        z_loss = aux_loss.z_loss(logits, mask)
        entropy = (torch.special.entr(probabilities.detach()).sum(-1) * mask).sum()
        auxiliary = moe.balance_weight * balance_loss + moe.z_loss_weight * z_loss
        custom_sums = self._custom_sums(x, logits, mask)
        if CUSTOM_LOSS in custom_sums:
            auxiliary = auxiliary + custom_sums[CUSTOM_LOSS]
        report = RouterReport(
            choices=decisions,
            counts=counts.sum(0),
            balance_loss=balance_loss.detach(),
            z_loss=z_loss.detach(),
            entropy=entropy,
            dropped=dropped,
            metrics={name: total.detach() for name, total in custom_sums.items()},
            replay_gap=gap,
        )
        weights = weights * moe.router.scale
        # This scales the auxiliary loss from a sum over local tokens to their part of the step's
        # mean. `Objective.loss_weights` computes the factor.
        return expert_ids, aux_loss.attach_loss(weights, auxiliary * context.aux_loss_scale), report

    def _can_fuse(self) -> bool:
        """Return whether the Triton kernel computes all that this router does after its logits."""
        # Ask the class and not the config: a custom model may build a subclass without naming it.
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
            forced = self._round_robin(context)
        elif forced is not None:
            forced, gap = self._choose(self._scores(logits.detach()), forced, context)
        pool = self.pool_counts if context.training else aux_loss.per_sequence
        weights, choices, counts, (balance_loss, z_loss, entropy, dropped) = route(
            logits, context.token_mask, self.bias, forced, context.aux_loss_scale, self.moe, pool
        )
        report = RouterReport(choices, counts, balance_loss, z_loss, entropy, dropped, {}, gap)
        return choices, weights, report

    def _round_robin(self, context: PassContext) -> Tensor:
        token_numbers = context.samples[:, None] * context.seq_length + context.positions
        return top_k.round_robin(token_numbers, self.moe)

    def _custom_sums(self, x: Tensor, logits: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """Sum `token_metrics` and `token_loss` over the tokens that are not padding."""
        values = dict(self.token_metrics(x, logits))
        if values.keys() != set(self.metrics):
            raise TypeError(
                f"{type(self).__name__}.token_metrics gives {sorted(values)}, and its attribute "
                f"`metrics` names {sorted(self.metrics)}"
            )
        if (loss := self.token_loss(x, logits)) is not None:
            values[CUSTOM_LOSS] = loss
        for name, value in values.items():
            if value.shape != mask.shape:  # a mean over the batch would depend on the layout
                raise TypeError(
                    f"{type(self).__name__}'s {name} must have a value for each token, "
                    f"{tuple(mask.shape)}, and has the shape {tuple(value.shape)}"
                )
        return {name: (value.float() * mask).sum() for name, value in values.items()}

    def _jittered(self, x: Tensor, context: PassContext) -> Tensor:
        """Apply Switch Transformer's multiplicative jitter to the router's input.

        The noise is a function of the seed, sample, layer and position, so recompute repeats it.
        """
        if not (self.moe.router.jitter and context.training):
            return x
        key, hidden = key_for(context.seed, f"jitter/{self.layer}"), x.shape[-1]
        token = random_bits(key, context.samples)[:, None] + context.positions * hidden
        noise = uniform(key, token[..., None] + torch.arange(hidden, device=x.device))
        return x.float() * noise.float().mul_(self.moe.router.jitter).add_(1)

    def _choose(
        self, scores: Tensor, forced: Tensor | None, context: PassContext
    ) -> tuple[Tensor, Tensor | None]:
        """Return the expert ids, and for forced ones their replay gap."""
        if self.moe.router.force_balance:
            return self._round_robin(context), None
        scores = self.preference(scores).detach()
        if forced is not None:
            return forced, top_k.replay_gap(scores, forced, self.moe)
        return top_k.top_experts(scores, self.moe), None


def _sparsemixer_weights(
    logits: Tensor, choices: Tensor, margin: float, forced_masks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Weight the choices as Phi-3.5-MoE does at inference (SparseMixer; Liu et al., 2024).

    The paper trains with sampled choices. These are the top-k, so training computes what is served.
    Also return the mask of each choice's softmax, [B, S, K x E]. Rounding can flip those as it can
    a choice, so `verify` forces them too.
    """
    weights, masks = [], []
    for slot, choice in enumerate(choices.split(1, -1)):
        chosen = logits.gather(-1, choice)
        is_near = chosen - logits <= 2 * margin * logits.abs().maximum(chosen)
        if forced_masks is not None:
            is_near = forced_masks.split(logits.shape[-1], -1)[slot]
        masks.append(is_near)
        weights.append(logits.where(is_near, -torch.inf).softmax(-1).gather(-1, choice))
        logits = logits.scatter(-1, choice, -torch.inf)
    return torch.cat(weights, -1), torch.cat(masks, -1)


def make_router(config: ModelConfig, layer: int) -> Router:
    """Build the router that the config names: ours, or a user's `_target_`."""
    return instantiate("model.moe.router", config.moe.router, Router, config, layer)
