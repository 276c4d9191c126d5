"""The interface of an update rule, and AdamW and SGD.

In fp32 they run on torch's fused kernels, and with less precision on those in `kernels/`. All take
a gradient divisor and a skip flag as tensors on the device. So one kernel unscales, clips and
updates, or skips the step, and the host never has to read the gradient norm.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from meshmoe.trainer import compat
from meshmoe.trainer.config.train import OptimizerConfig
from meshmoe.trainer.optim.kernels.update import Chunk, Kernel, Update
from meshmoe.trainer.optim.shard_state import ShardState


@dataclass
class UpdateRule(ABC):
    """Updates a parameter group: shards that have the same device and weight decay."""

    members: list[ShardState]
    weight_decay: float
    config: OptimizerConfig
    kernel: Kernel  # used if `config.rounds`

    @abstractmethod
    def step(self, lr: float, divisor: Tensor, skipped: Tensor, updates: Tensor) -> None:
        """Update the weights in place with `grad / divisor`, or do nothing if `skipped` is 1.

        The tensors are fp32 scalars on the shards' device. `updates` counts the steps that were not
        skipped, including this one.
        """

    def _batches(self) -> Iterator[list[Chunk]]:
        """Yield all shards whose state is on the device, and then the others chunk by chunk."""
        offloaded = [one for one in self.members if one.streamer is not None]
        resident = (one for one in self.members if one.streamer is None)
        if chunks := [chunk for one in resident for chunk in one.chunks()]:
            yield chunks
        yield from ([chunk] for one in offloaded for chunk in one.chunks())

    def _run_kernel(self, update: Update) -> None:
        for batch in self._batches():
            for chunk in batch:
                self.kernel(update, chunk)

    def _tensor_lists(self) -> Iterator[list[list[Tensor]]]:
        """Yield each batch as lists of its weights, its gradients and each of its fp32 states."""
        for batch in self._batches():
            rows = ((one.weight, one.grad, *(s.values for s in one.states)) for one in batch)
            yield [list(column) for column in zip(*rows, strict=True)]


class AdamW(UpdateRule):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    def step(self, lr: float, divisor: Tensor, skipped: Tensor, updates: Tensor) -> None:
        config, scalars = self.config, (divisor, skipped, updates)
        if config.rounds:
            decay = self.weight_decay
            self._run_kernel(Update.of("adamw", lr, decay, scalars, config.betas, config.eps))
            return
        for weights, grads, exp_avgs, exp_avg_sqs in self._tensor_lists():
            compat.fused_adamw(
                weights,
                grads,
                exp_avgs,
                exp_avg_sqs,
                [],  # AMSGrad's state
                [updates] * len(weights),
                lr=lr,
                beta1=config.betas[0],
                beta2=config.betas[1],
                weight_decay=self.weight_decay,
                eps=config.eps,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
                found_inf=skipped,
            )


class Sgd(UpdateRule):
    """SGD, with momentum if the config has any."""

    def step(self, lr: float, divisor: Tensor, skipped: Tensor, updates: Tensor) -> None:
        momentum, scalars = self.config.momentum, (divisor, skipped, updates)
        if self.config.rounds:
            self._run_kernel(Update.of("sgd", lr, self.weight_decay, scalars, (momentum, 0.0)))
            return
        for weights, grads, *state in self._tensor_lists():
            compat.fused_sgd(
                weights,
                grads,
                state[0] if state else [],
                lr=lr,
                momentum=momentum,
                weight_decay=self.weight_decay,
                dampening=0.0,
                nesterov=False,
                maximize=False,
                is_first_step=False,  # the momentum starts at zero, so no step is special
                grad_scale=divisor,
                found_inf=skipped,
            )
