"""The interface of an update rule, and AdamW and SGD on torch's fused kernels.

The fused kernels take a gradient divisor and a skip flag as tensors on the device. So one kernel
unscales, clips and updates, or skips the step, and the host never has to read the gradient norm.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from meshmoe.trainer import compat
from meshmoe.trainer.config.train import OptimizerConfig
from meshmoe.trainer.parallel.placement import ParameterShard


@dataclass
class UpdateRule(ABC):
    """Updates a parameter group: shards that have the same device and weight decay."""

    shards: list[ParameterShard]
    states: list[dict[str, Tensor]]  # the optimizer state of each shard
    weight_decay: float
    config: OptimizerConfig

    @abstractmethod
    def step(self, lr: float, divisor: Tensor, skipped: Tensor, updates: Tensor) -> None:
        """Update the weights in place with `grad / divisor`, or do nothing if `skipped` is 1.

        The tensors are fp32 scalars on the shards' device. `updates` counts the steps that were not
        skipped, including this one.
        """

    def _tensor_lists(self, *state_keys: str) -> list[list[Tensor]]:
        """Return lists of the weights, the gradients and each named state, without empty shards."""
        rows = [
            (shard.weight, shard.grad, *(state[key] for key in state_keys))
            for shard, state in zip(self.shards, self.states, strict=True)
        ]
        non_empty = (row for row in rows if row[0].numel())
        return [list(column) for column in zip(*non_empty, strict=True)]


class AdamW(UpdateRule):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    def step(self, lr: float, divisor: Tensor, skipped: Tensor, updates: Tensor) -> None:
        tensor_lists = self._tensor_lists("exp_avg", "exp_avg_sq")
        if not tensor_lists:
            return
        weights, grads, exp_avgs, exp_avg_sqs = tensor_lists
        compat.fused_adamw(
            weights,
            grads,
            exp_avgs,
            exp_avg_sqs,
            [],  # AMSGrad's state
            [updates] * len(weights),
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


class Sgd(UpdateRule):
    """SGD, with momentum if the config has any."""

    def step(self, lr: float, divisor: Tensor, skipped: Tensor, updates: Tensor) -> None:
        tensor_lists = self._tensor_lists(*self.states[0])  # "momentum", or no state at all
        if not tensor_lists:
            return
        weights, grads, *state = tensor_lists
        compat.fused_sgd(
            weights,
            grads,
            state[0] if state else [],
            lr=lr,
            momentum=self.config.momentum,
            weight_decay=self.weight_decay,
            dampening=0.0,
            nesterov=False,
            maximize=False,
            is_first_step=False,  # the momentum starts at zero, so the first step is not special
            grad_scale=divisor,
            found_inf=skipped,
        )
