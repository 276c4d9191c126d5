"""AdamW and SGD, as fused kernels that also unscale, clip and skip."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from meshmoe.trainer import compat
from meshmoe.trainer.config.optimizer import OptimizerConfig
from meshmoe.trainer.parallel.shards import ParameterShard


@dataclass
class Rule(ABC):
    """Updates some shards that are on one device."""

    shards: list[ParameterShard]
    states: list[dict[str, Tensor]]
    weight_decay: float
    config: OptimizerConfig

    @abstractmethod
    def step(self, lr: float, divisor: Tensor, skipped: Tensor, updates: Tensor) -> None:
        """The tensors are fp32 scalars. `updates` counts this one, unless it is skipped."""

    def _columns(self, *keys: str) -> list[list[Tensor]]:
        """The weights, the gradients and the named state, of the shards that are not empty."""
        rows = [
            (shard.weight, shard.grad, *(state[key] for key in keys))
            for shard, state in zip(self.shards, self.states, strict=True)
        ]
        return [list(column) for column in zip(*(r for r in rows if r[0].numel()), strict=True)]


class AdamW(Rule):
    def step(self, lr: float, divisor: Tensor, skipped: Tensor, updates: Tensor) -> None:
        if columns := self._columns("exp_avg", "exp_avg_sq"):
            compat.fused_adamw(
                *columns,
                [],
                [updates] * len(columns[0]),
                lr=lr,
                beta1=self.config.betas[0],
                beta2=self.config.betas[1],
                weight_decay=self.weight_decay,
                eps=self.config.eps,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
                found_inf=skipped,
            )


class Sgd(Rule):
    def step(self, lr: float, divisor: Tensor, skipped: Tensor, updates: Tensor) -> None:
        if columns := self._columns(*self.states[0]):
            weights, grads, *momenta = columns
            compat.fused_sgd(
                weights,
                grads,
                momenta[0] if momenta else [],
                lr=lr,
                momentum=self.config.momentum,
                weight_decay=self.weight_decay,
                dampening=0.0,
                nesterov=False,
                maximize=False,
                is_first_step=False,  # from a buffer of zeros, the first step is like any other
                grad_scale=divisor,
                found_inf=skipped,
            )
