"""The small modules. Each computes in the precision of its input, whatever its weight's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.config import KernelsConfig
from meshmoe.models.hooks import is_hooked
from meshmoe.models.kernels.lookup import lookup
from meshmoe.models.kernels.loss import VocabularyShare, summed_cross_entropy
from meshmoe.models.kernels.norms import add_rms_norm, rms_norm
from meshmoe.models.kernels.postponed import Postponed
from meshmoe.models.kernels.products import joint_linear
from meshmoe.models.layers.parameters import SpecModule


class Linear(SpecModule):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, *, bias: bool = False, **sizes: int) -> None:
        """`sizes` names the output axis, then the input axis."""
        super().__init__()
        self.declare("weight", sizes)
        self.register_parameter("bias", None)
        if bias:
            self.declare("bias", dict([*sizes.items()][:1]), constant=0.0)
        self.terms = 1  # where ranks add their outputs up, each brings a share of the bias
        self.alone = False  # set where something wraps this module, so that it must be called
        self.postponed: Postponed | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.postponed is None:
            out = F.linear(x, self.weight.to(x.dtype))
        else:
            out = joint_linear(x, self.weight.to(x.dtype), postponed=self.postponed)
        return out if self.bias is None else out.add(self.bias.to(x.dtype), alpha=1 / self.terms)


def project_together(x: Tensor, *linears: Linear) -> Tensor:
    """The outputs side by side, from one product. All have a bias, or none."""
    if any(linear.alone for linear in linears):
        return torch.cat([linear(x).to(x.dtype) for linear in linears], -1)
    weights = (linear.weight.to(x.dtype) for linear in linears)
    out = joint_linear(x, *weights, postponed=linears[0].postponed)
    biases = [linear.bias for linear in linears if linear.bias is not None]
    return out + torch.cat(biases).to(x.dtype) if biases else out


def _call(function: Callable[..., Tensor], *args: Any) -> Tensor:
    return function(*args)


class Pointwise(SpecModule):
    """A module with a step that costs less to repeat than its result does to keep.

    It takes that step, a pure function, through `run_cheap`, which selective recompute replaces.
    """

    def __init__(self) -> None:
        super().__init__()
        self.run_cheap: Callable[..., Tensor] = _call


class RMSNorm(Pointwise):
    weight: Tensor

    def __init__(self, eps: float, **size: int) -> None:
        super().__init__()
        self.eps = eps
        self.declare("weight", size, constant=1.0)
        self.kernels = KernelsConfig()
        self.alone = False  # set where something wraps this module, so that it must be called

    def forward(self, x: Tensor) -> Tensor:
        return self.run_cheap(rms_norm, x, self.weight.to(x.dtype), self.eps, self.kernels.norm)


def add_and_norm(x: Tensor, update: Tensor, norm: RMSNorm) -> tuple[Tensor, Tensor]:
    """Return x + update and its norm, from one kernel if `norm` has one and need not be called."""
    fusable = type(norm) is RMSNorm and norm.kernels.norm in ("triton", "compiled")
    if fusable and x.dtype == update.dtype and not (norm.alone or is_hooked(norm)):
        return add_rms_norm(x, update, norm.weight.to(x.dtype), norm.eps, norm.kernels.norm)
    x = x + update
    return x, norm(x)


class Embedding(SpecModule):
    weight: Tensor

    def __init__(self, vocabulary: int, hidden: int, padding: int | None = None) -> None:
        super().__init__()
        self.padding = padding  # the row that a look-up gives no gradient
        self.declare("weight", {"vocabulary": vocabulary, "hidden": hidden})

    def forward(self, tokens: Tensor) -> Tensor:
        return lookup(tokens, self.weight, self.padding)


class Head(SpecModule):
    """The output layer and the loss in one, so that no caller has to hold the logits."""

    weight: Tensor

    def __init__(self, vocabulary: int, hidden: int, *, tied: bool) -> None:
        super().__init__()
        self.share: VocabularyShare | None = None  # None: its rows are just the vocabulary
        self.kernels = KernelsConfig()
        self.backward_follows = True  # soon, and so it pays to work the gradients out at once
        if not tied:
            self.declare("weight", {"vocabulary": vocabulary, "hidden": hidden})

    def forward(self, x: Tensor, labels: Tensor | None, embedding: Tensor | None) -> Tensor:
        """The cross-entropy summed over labelled tokens; without labels, logits [B, S, V]."""
        weight = (self.weight if embedding is None else embedding).to(x.dtype)
        if labels is None:
            return F.linear(x, weight[: self.share.rows] if self.share else weight).float()
        inputs = x.flatten(0, 1), weight, labels.flatten(), self.share
        return summed_cross_entropy(
            *inputs, at_once=self.backward_follows, kernel=self.kernels.loss
        )
