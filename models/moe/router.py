"""Chooses each token's experts, and weights them."""

import torch
from torch import Tensor

from models.config import ModelConfig
from models.context import PassContext, RouterReport
from models.kernels.counter_rng import key_for, random_bits, uniform
from models.kernels.products import fp32_linear
from models.moe import balance, choice
from models.parameters import SpecModule

_TINY = 1e-20  # sigmoid scores can all be zero


class Router(SpecModule):
    weight: Tensor
    bias: Tensor | None  # [E], fp32; it sways the choice, and never the weights

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.moe = moe = config.moe
        self.layer = layer
        self.pool_counts: balance.CountPool = (
            balance.per_sequence if moe.lbl_process_group == "sequence" else balance.per_micro_batch
        )
        self.declare("weight", {"choice": moe.num_experts, "hidden": config.hidden_size})
        bias = torch.zeros(moe.num_experts) if moe.router.bias_update_rate else None
        self.register_buffer("bias", bias)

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
        logits = fp32_linear(x, self.weight)
        if moe.router.score == "softmax":
            scores = probabilities = logits.softmax(-1)
        else:
            scores = logits.sigmoid()
            probabilities = scores / (scores.sum(-1, keepdim=True) + _TINY)
        choices, gap = self._choose(scores.detach(), forced, context)
        weights = chosen = scores.gather(-1, choices)
        if moe.renormalizes:
            weights = weights / (weights.sum(-1, keepdim=True) + _TINY)

        expert_ids, dropped = choices, choices.new_zeros(())
        if moe.capacity_factor is not None and context.training:
            kept = choice.within_capacity(choices, chosen.detach(), real, moe)
            expert_ids, dropped = choices.where(kept, -1), (~kept & real[..., None]).sum()

        counts = balance.count_choices(choices, real, moe.num_experts)
        pooled = self.pool_counts(counts) if context.training else counts
        uneven = balance.balance_loss(probabilities, pooled, real)
        large = balance.z_loss(logits, real)
        entropy = (torch.special.entr(probabilities.detach()).sum(-1) * real).sum()
        report = RouterReport(
            choices, counts.sum(0), uneven.detach(), large.detach(), entropy, dropped, gap
        )
        loss = moe.balance_weight * uneven + moe.z_loss_weight * large
        weights = weights * moe.router.scale
        return expert_ids, balance.attach_loss(weights, loss * context.router_loss_scale), report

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
            numbers = context.samples[:, None] * context.length + context.positions
            return choice.in_turn(numbers, self.moe), None
        if self.bias is not None:
            scores = scores + self.bias
        if forced is not None:
            return forced, choice.replay_gap(scores, forced, self.moe)
        return choice.top_experts(scores, self.moe), None

    def rebalance(self, counts: Tensor) -> None:
        """Move the bias, given the whole step's counts [E]. Integers keep the comparison exact.

        Counts that are all zero leave it as it is.
        """
        if self.bias is not None:
            direction = (counts.sum() - counts * len(counts)).sign()
            self.bias.add_(direction.to(self.bias), alpha=self.moe.router.bias_update_rate)
