"""Cases for the fused AdamW and SGD updates, and for Muon's orthogonalisation."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import torch

from meshmoe.trainer.checks.case import Case, RandomTensors, Rounding, Tensors
from meshmoe.trainer.config.train import OptimizerConfig
from meshmoe.trainer.optim import muon
from meshmoe.trainer.optim.rules import AdamW, Sgd

# The learning rate is so large that the weight's rounding cannot hide an error in the update.
_LR, _DECAY, _DIVISOR = 0.5, 0.1, 4.0
_SKIPPED = False, True, False  # by step. A skipped step's gradient is NaN.
_ROUNDINGS_PER_STEP = 32  # AdamW's, with those of its bias corrections


@dataclass(frozen=True)
class UpdateCase(Case):
    """Three optimizer steps on one matrix, of which the second is skipped."""

    kind: Literal["adamw", "sgd"]
    rows: int
    columns: int

    fp32_outputs = "weight", "exp_avg", "exp_avg_sq", "momentum"

    @property
    def reduction_length(self) -> int:
        return _ROUNDINGS_PER_STEP * len(_SKIPPED)

    @property
    def _config(self) -> OptimizerConfig:
        return OptimizerConfig(kind=self.kind, momentum=0.9 if self.kind == "sgd" else 0.0)

    def inputs(self, random: RandomTensors) -> Tensors:
        grads = random.normal(len(_SKIPPED), self.rows, self.columns).float()
        grads[_SKIPPED.index(True)] = torch.nan
        return {"weight": random.normal(self.rows, self.columns).float(), "grads": grads}

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        names = ("exp_avg", "exp_avg_sq") if self.kind == "adamw" else ("momentum",)

        def call(x: Tensors) -> Tensors:
            shard: Any = SimpleNamespace(weight=x["weight"].clone())
            state = {name: torch.zeros_like(shard.weight) for name in names}
            rule_class = AdamW if self.kind == "adamw" else Sgd
            rule = rule_class([shard], [state], _DECAY, self._config)
            for step, skipped in enumerate(_SKIPPED):
                shard.grad, updates = x["grads"][step].clone(), _SKIPPED[: step + 1].count(False)
                scalars = (shard.weight.new_full((), n) for n in (_DIVISOR, skipped, updates))
                rule.step(_LR, *scalars)
            return {"weight": shard.weight, **state}

        return call

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        config, weight = self._config, x["weight"]
        grads = [
            g / _DIVISOR for g, skipped in zip(x["grads"], _SKIPPED, strict=True) if not skipped
        ]
        if self.kind == "sgd":
            momentum = torch.zeros_like(weight)
            for grad in grads:
                momentum = config.momentum * momentum + grad + _DECAY * weight
                weight = weight - _LR * momentum
            return {"weight": weight, "momentum": momentum}
        exp_avg, exp_avg_sq = torch.zeros_like(weight), torch.zeros_like(weight)
        beta1, beta2 = config.betas
        for step, grad in enumerate(grads, 1):
            exp_avg = beta1 * exp_avg + (1 - beta1) * grad
            exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad.square()
            denominator = (exp_avg_sq / (1 - beta2**step)).sqrt() + config.eps
            weight = weight * (1 - _LR * _DECAY) - _LR * exp_avg / (1 - beta1**step) / denominator
        return {"weight": weight, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}


@dataclass(frozen=True)
class MuonCase(Case):
    """The Newton-Schulz iteration on a batch of two matrices."""

    rows: int
    columns: int

    @property
    def reduction_length(self) -> int:
        return max(self.rows, self.columns)

    def inputs(self, random: RandomTensors) -> Tensors:
        return {"matrices": random.normal(2, self.rows, self.columns)}

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        return lambda x: {"update": muon.orthogonalise(x["matrices"].float(), x["matrices"].dtype)}

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        a, b, c = muon.NS_COEFFICIENTS
        update = rounded(x["matrices"] / x["matrices"].square().sum((1, 2), keepdim=True).sqrt())
        for _ in range(muon.NS_STEPS):
            gram = rounded(update @ update.mT)
            update = rounded(a * update + rounded(b * gram + c * gram @ gram) @ update)
        return {"update": update}
