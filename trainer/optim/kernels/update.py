"""The arguments that every low-precision update kernel takes."""

import importlib
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from meshmoe.trainer.optim.rounding import GlobalIndex
from meshmoe.trainer.optim.state import Stored

# `nesterov` is Muon's first half: it updates the momentum, and overwrites the chunk's `weight`,
# which is a temporary, with the direction to orthogonalise.
Rule = Literal["adamw", "sgd", "nesterov"]


class Chunk(NamedTuple):
    """Consecutive elements of one shard, as flat views."""

    weight: Tensor
    grad: Tensor
    states: list[Stored]
    keys: list[int]  # of the rounding noise: the weight's, and then each state's
    indices: GlobalIndex
    start: int  # in the flat shard


class Update(NamedTuple):
    """A rule, with its coefficients for one step."""

    rule: Rule
    lr: float
    weight_decay: float
    beta1: float  # or the momentum
    beta2: float
    eps: float
    # What the host never reads, in fp32: the gradient's factor, whether the step is skipped, the
    # number of updates, and the factors that correct the bias of exp_avg and of sqrt(exp_avg_sq).
    on_device: Tensor

    @classmethod
    def of(
        cls,
        rule: Rule,
        lr: float,
        weight_decay: float,
        scalars: tuple[Tensor, Tensor, Tensor],
        betas: tuple[float, float] = (0.0, 0.0),
        eps: float = 0.0,
    ) -> "Update":
        """`scalars` are the `divisor`, `skipped` and `updates` of `UpdateRule.step`."""
        divisor, skipped, updates = (scalar.double() for scalar in scalars)
        first, second = (1 - beta**updates for beta in betas)
        on_device = torch.stack([1 / divisor, skipped, updates, 1 / first, second.rsqrt()])
        return cls(rule, lr, weight_decay, *betas, eps, on_device.float())


Kernel = Callable[[Update, Chunk], None]


def load_kernel(name: str) -> Kernel:
    """Return the kernel that `kernels.optimizer` names. An `auto` means torch."""
    module = name if name in ("c", "triton") else "chunked"
    return importlib.import_module(f"{__package__}.{module}").update
