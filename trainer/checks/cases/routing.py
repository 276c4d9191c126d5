"""Cases for the router with its auxiliary losses, and for the permutation around an all-to-all."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.config import KernelsConfig, MoEConfig, RouterConfig
from meshmoe.models.context import PassContext
from meshmoe.models.moe.aux_loss import attach_loss
from meshmoe.models.moe.router import Router
from meshmoe.trainer.checks.case import Case, RandomTensors, Rounding, Tensors
from meshmoe.trainer.checks.cases.experts import choose_experts, minimal_model_config
from meshmoe.trainer.parallel.expert.routing import plan_permutation

# Far above a run's, so that the auxiliary losses' gradients are as large as the weights'.
_BALANCE_WEIGHT, _Z_WEIGHT = 0.5, 0.05
_PADDING_FRACTION = 0.1
_MIN_GAP = 1e-4  # between two ranked scores, relative: fp32 resolves it, and bf16 does not


def _min_gap(ranked: Tensor) -> Tensor:
    """Return the smallest relative gap between neighbours in each sorted row, ignoring -inf."""
    gaps = (ranked[..., :-1] - ranked[..., 1:]) / ranked[..., :-1].abs()
    return F.pad(gaps, (0, 1), value=1.0).amin(-1)


@dataclass(frozen=True)
class RouterCase(Case):
    """The router on hidden states [B, S, H], with padding and both auxiliary losses."""

    batch: int
    length: int
    hidden: int
    experts: int
    top_k: int
    router: RouterConfig

    @property
    def reduction_length(self) -> int:
        return max(self.batch * self.length, self.hidden)

    @property
    def _moe(self) -> MoEConfig:
        weights = {"balance_loss_weight": _BALANCE_WEIGHT, "z_loss_weight": _Z_WEIGHT}
        return MoEConfig(self.experts, self.top_k, router=self.router, **weights)  # type: ignore[arg-type]

    def inputs(self, random: RandomTensors) -> Tensors:
        x = {
            "x": random.normal(self.batch, self.length, self.hidden),
            "weight": random.leaf(self.experts, self.hidden, std=self.hidden**-0.5),
            "token_mask": random.uniform(self.batch, self.length) > _PADDING_FRACTION,
        }
        if self.router.has_bias:
            x["bias"] = random.uniform(self.experts) / self.experts
        # A near tie may go either way, so such a token becomes a copy of the clearest one.
        logits = F.linear(x["x"].float(), x["weight"].detach().float())
        _, gaps = self._choose(self._scores(logits), x.get("bias"))
        clearest = x["x"].flatten(0, 1)[gaps.argmax()]
        x["x"] = x["x"].where(gaps[..., None] > _MIN_GAP, clearest).requires_grad_()
        return x

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.router.score == "softmax" else logits.sigmoid()

    def _choose(self, scores: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each token's experts, best first, and the smallest gap that decided them."""
        router, preference = self.router, scores if bias is None else scores + bias
        gaps = torch.ones_like(scores[..., 0])
        if router.num_groups > 1:
            grouped = preference.unflatten(-1, (router.num_groups, -1))
            scored_by = 2 if router.group_score == "top2" else 1
            best = grouped.sort(descending=True).values[..., :scored_by]
            ranked = best.sum(-1).sort(descending=True)
            gaps = _min_gap(ranked.values[..., router.top_groups - 1 : router.top_groups + 1])
            left_out = ranked.indices.argsort() >= router.top_groups
            preference = grouped.masked_fill(left_out[..., None], -torch.inf).flatten(-2)
        values, ids = preference.sort(descending=True)
        return ids[..., : self.top_k], gaps.minimum(_min_gap(values[..., : self.top_k + 1]))

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        with torch.device("meta"):
            router = Router(minimal_model_config(self._moe, self.hidden), 0)
        router.kernels = KernelsConfig(router=kernel)  # type: ignore[arg-type]
        del router.weight
        positions = torch.arange(self.length, device=device)[None]
        samples, scale = torch.arange(self.batch, device=device), torch.ones((), device=device)

        def call(x: Tensors) -> Tensors:
            router.weight, router.bias = x["weight"], x.get("bias")
            context = PassContext(
                positions, x["token_mask"], samples, training=True, aux_loss_scale=scale
            )
            ids, weights, report = router.route(x["x"], None, context)
            losses = {"balance_loss": report.balance_loss, "z_loss": report.z_loss}
            return {"ids": ids, "weights": weights, "counts": report.counts, **losses}

        return call

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        exact, token_mask = F.linear(x["x"], x["weight"]), x["token_mask"][..., None]
        ids, _ = self._choose(self._scores(exact.detach()), x.get("bias"))
        logits = rounded(exact)
        scores = self._scores(logits)
        weights = scores.gather(-1, ids)
        if self._moe.renormalizes:
            weights = weights / weights.sum(-1, keepdim=True)
        counts = (torch.zeros_like(scores).scatter(-1, ids, 1) * token_mask).sum(1, keepdim=True)
        fractions = counts / counts.sum(-1, keepdim=True).clamp(min=1)
        balance = (
            self.experts * (fractions * scores / scores.sum(-1, keepdim=True) * token_mask).sum()
        )
        z_loss = (logits.logsumexp(-1, keepdim=True).square() * token_mask).sum()
        auxiliary = _BALANCE_WEIGHT * balance + _Z_WEIGHT * z_loss
        return {
            "ids": ids,
            "weights": attach_loss(weights * self.router.scale, auxiliary),
            "counts": counts.sum((0, 1)).long(),
            "balance_loss": balance.detach(),
            "z_loss": z_loss.detach(),
        }

    def halved(self) -> Self | None:
        return replace(self, length=self.length // 2) if self.length > 1 else None


@dataclass(frozen=True)
class PermuteCase(Case):
    """Permuting tokens [T, H] by destination rank, and unpermuting the rows that come back."""

    tokens: int
    hidden: int
    local_experts: int
    ranks: int
    top_k: int
    uneven: bool = False

    @property
    def reduction_length(self) -> int:
        return self.ranks

    def _pairs(self, ids: Tensor) -> Tensor:
        """Return [ranks, T]: how many of each token's experts each rank holds."""
        ranks = torch.arange(self.ranks, device=ids.device)[:, None, None]
        return (ids // self.local_experts == ranks).sum(-1)

    def inputs(self, random: RandomTensors) -> Tensors:
        experts = self.local_experts * self.ranks
        ids = choose_experts(random, self.tokens, experts, self.top_k, uneven=self.uneven)
        return {
            "ids": ids,
            "tokens": random.leaf(self.tokens, self.hidden),
            "returned": random.leaf(int((self._pairs(ids) > 0).sum()), self.hidden),
        }

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        def call(x: Tensors) -> Tensors:
            plan = plan_permutation(x["ids"], self.local_experts, self.ranks, kernel)
            row_map = plan.row_map(len(x["returned"]))
            sent, combined = row_map.permute(x["tokens"]), row_map.unpermute(x["returned"])
            return {"counts": plan.counts, "sent": sent, "combined": combined}

        return call

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        pairs = self._pairs(x["ids"])
        token = pairs.nonzero()[:, 1]
        return {
            "counts": torch.stack([(pairs > 0).sum(1), pairs.sum(1)], 1),
            "sent": x["tokens"][token],
            "combined": rounded(torch.zeros_like(x["tokens"]).index_add(0, token, x["returned"])),
        }

    def halved(self) -> Self | None:
        return replace(self, tokens=self.tokens // 2) if self.tokens > 1 else None
