"""Cases for the fused updates, in fp32 and in low precision, and for Muon's orthogonalisation."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import torch

from meshmoe.trainer.checks.case import Case, RandomTensors, Rounding, Tensors
from meshmoe.trainer.config.train import OptimizerConfig
from meshmoe.trainer.optim import muon
from meshmoe.trainer.optim.kernels.update import Chunk, Rule, Update, load_kernel
from meshmoe.trainer.optim.rounding import GlobalIndex
from meshmoe.trainer.optim.rules import AdamW, Sgd
from meshmoe.trainer.optim.shard_state import ShardState
from meshmoe.trainer.optim.state import Stored, zero_state
from meshmoe.trainer.parallel.fsdp.units import DTYPES

# The learning rate is so large that the weight's rounding cannot hide an error in the update.
_LR, _DECAY, _DIVISOR = 0.5, 0.1, 4.0
_SKIPPED = False, True, False  # by step. A skipped step's gradient is NaN.
_ROUNDINGS_PER_STEP = 32  # AdamW's, with those of its bias corrections
_MAX_TIPPED, _OTHER_NOISE = 0.01, "the sign of other rounding noise"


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
            weight = x["weight"].clone()
            shard: Any = SimpleNamespace(name="", weight=weight, shape=weight.shape, offsets=(0, 0))
            state = {name: torch.zeros_like(weight) for name in names}
            member = ShardState(shard, {name: Stored(one) for name, one in state.items()}, seed=0)
            rule_class = AdamW if self.kind == "adamw" else Sgd
            rule = rule_class([member], _DECAY, self._config, load_kernel("torch"))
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
class RoundedUpdateCase(Case):
    """Two steps of a low-precision kernel on a shard, against those of `kernels.optimizer=torch`.

    Where the last fp32 bits differ, an element may round the other way. Few may do so.
    """

    rule: Rule
    rows: int
    columns: int
    state_dtype: Literal["fp32", "bf16", "int8"]
    master_dtype: Literal["fp32", "bf16"]

    bf16_outputs = "weight", "exp_avg", "exp_avg_sq", "momentum"

    @property
    def reduction_length(self) -> int:
        return _ROUNDINGS_PER_STEP

    def inputs(self, random: RandomTensors) -> Tensors:
        shape = self.rows, self.columns
        grads = random.normal(len(_SKIPPED), *shape).float() * random.normal(*shape).float().exp()
        grads[_SKIPPED.index(True)], grads[:, 0] = torch.nan, 0
        x = {"weight": random.normal(*shape).float(), "grads": grads}
        return x | {f"torch's {name}": value for name, value in self._run("torch", x).items()}

    def _run(self, kernel: str, x: Tensors) -> Tensors:
        shape, master = (self.rows, self.columns), DTYPES[self.master_dtype]
        config, weight = (
            OptimizerConfig(state_dtype=self.state_dtype),
            x["weight"].to(master, copy=True),
        )
        names = ["exp_avg", "exp_avg_sq"] if self.rule == "adamw" else ["momentum"]
        states = [zero_state(name, shape, shape, config, weight.device) for name in names]
        flat = [state.span(0, weight.numel()) for state in states]
        keys, index = [*range(1 + len(names))], GlobalIndex(1 << 32, self.columns, 2 * self.columns)
        for step, skipped in enumerate(_SKIPPED):
            values = _DIVISOR, skipped, _SKIPPED[: step + 1].count(False)
            scalars: Any = tuple(x["grads"].new_full((), value) for value in values)
            update = Update.of(self.rule, _LR, _DECAY, scalars, config.betas, config.eps)
            grad = x["grads"][step].to(master).view(-1)
            load_kernel(kernel)(update, Chunk(weight.view(-1), grad, flat, keys, index, 0))
        return {"weight": weight.float()} | dict(
            zip(names, map(Stored.decode, states), strict=True)
        )

    def bind(self, kernel: str, device: torch.device) -> Callable[[Tensors], Tensors]:
        def call(x: Tensors) -> Tensors:
            results = self._run(kernel, x)
            tipped = [
                (~value.isclose(x[f"torch's {name}"], 1e-4, 1e-5)).float().mean()
                for name, value in results.items()
            ]
            return results | {_OTHER_NOISE: torch.stack(tipped).gt(_MAX_TIPPED).any().long()}

        return call

    def reference(self, x: Tensors, rounded: Rounding) -> Tensors:
        results = {name: x[key] for name in self.bf16_outputs if (key := f"torch's {name}") in x}
        return results | {_OTHER_NOISE: x["weight"].new_zeros((), dtype=torch.int64)}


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
