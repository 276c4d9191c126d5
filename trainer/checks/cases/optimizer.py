"""The fused update rules, and Muon's orthogonalisation."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import torch

from meshmoe.trainer.checks.case import Case, Draw, Stored, Tensors
from meshmoe.trainer.config.optimizer import OptimizerConfig
from meshmoe.trainer.optim import muon
from meshmoe.trainer.optim.rules import AdamW, Sgd

# A rate so large that an error in the update is not lost in the rounding of the weight.
_LR, _DECAY, _DIVISOR = 0.5, 0.1, 4.0
_SKIPPED = False, True, False  # by step. A skipped step's gradient is NaN.
_ROUNDINGS_A_STEP = 32  # AdamW's, with those of its bias corrections


@dataclass(frozen=True)
class UpdateCase(Case):
    kind: Literal["adamw", "sgd"]
    rows: int
    columns: int

    fp32_outputs = "weight", "exp_avg", "exp_avg_sq", "momentum"

    @property
    def longest_sum(self) -> int:
        return _ROUNDINGS_A_STEP * len(_SKIPPED)

    @property
    def _config(self) -> OptimizerConfig:
        return OptimizerConfig(kind=self.kind, momentum=0.9 if self.kind == "sgd" else 0.0)

    def inputs(self, draw: Draw) -> Tensors:
        grads = draw.normal(len(_SKIPPED), self.rows, self.columns).float()
        grads[_SKIPPED.index(True)] = torch.nan
        return {"weight": draw.normal(self.rows, self.columns).float(), "grads": grads}

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        names = ("exp_avg", "exp_avg_sq") if self.kind == "adamw" else ("momentum",)

        def call(x: Tensors) -> Tensors:
            shard: Any = SimpleNamespace(weight=x["weight"].clone())
            state = {name: torch.zeros_like(shard.weight) for name in names}
            rule = (AdamW if self.kind == "adamw" else Sgd)([shard], [state], _DECAY, self._config)
            for step, skipped in enumerate(_SKIPPED):
                shard.grad, updates = x["grads"][step].clone(), _SKIPPED[: step + 1].count(False)
                scalars = (shard.weight.new_full((), n) for n in (_DIVISOR, skipped, updates))
                rule.step(_LR, *scalars)
            return {"weight": shard.weight, **state}

        return call

    def reference(self, x: Tensors, stored: Stored) -> Tensors:
        config, weight = self._config, x["weight"]
        grads = [
            g / _DIVISOR for g, skipped in zip(x["grads"], _SKIPPED, strict=True) if not skipped
        ]
        first, second = torch.zeros_like(weight), torch.zeros_like(weight)
        if self.kind == "sgd":
            for grad in grads:
                first = config.momentum * first + grad + _DECAY * weight
                weight = weight - _LR * first
            return {"weight": weight, "momentum": first}
        beta1, beta2 = config.betas
        for step, grad in enumerate(grads, 1):
            first = beta1 * first + (1 - beta1) * grad
            second = beta2 * second + (1 - beta2) * grad.square()
            size = (second / (1 - beta2**step)).sqrt() + config.eps
            weight = weight * (1 - _LR * _DECAY) - _LR * first / (1 - beta1**step) / size
        return {"weight": weight, "exp_avg": first, "exp_avg_sq": second}


@dataclass(frozen=True)
class MuonCase(Case):
    rows: int
    columns: int

    @property
    def longest_sum(self) -> int:
        return max(self.rows, self.columns)

    def inputs(self, draw: Draw) -> Tensors:
        return {"matrices": draw.normal(2, self.rows, self.columns)}

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        return lambda x: {"update": muon.orthogonalise(x["matrices"].float(), x["matrices"].dtype)}

    def reference(self, x: Tensors, stored: Stored) -> Tensors:
        a, b, c = muon.COEFFICIENTS
        update = stored(x["matrices"] / x["matrices"].square().sum((1, 2), keepdim=True).sqrt())
        for _ in range(muon.STEPS):
            gram = stored(update @ update.mT)
            update = stored(a * update + stored(b * gram + c * gram @ gram) @ update)
        return {"update": update}
