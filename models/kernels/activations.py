"""Activations and gated units, each with its derivative for the hand-written backward passes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_aten = torch.ops.aten


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[..., Tensor]  # (the output's gradient, the input, grad_input=the result)


ACTIVATIONS = {
    "silu": Activation(F.silu, _aten.silu_backward.grad_input),
    "gelu": Activation(F.gelu, _aten.gelu_backward.grad_input),
    "relu": Activation(F.relu, partial(_aten.threshold_backward.grad_input, threshold=0)),
}


class Unit(NamedTuple):
    """What stands between a feed-forward layer's two products: [..., parts x W] -> [..., W]."""

    activation: str
    parts: int  # 2: gate, then up; 1: a plain activation

    def plain(self, hidden: Tensor) -> Tensor:
        return self.with_opened_gate(hidden)[0]

    def with_opened_gate(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        gate, *up = hidden.chunk(self.parts, dim=-1)
        opened = ACTIVATIONS[self.activation].forward(gate)
        return opened * up[0] if up else opened, opened

    def backward(self, grad: Tensor, hidden: Tensor, opened: Tensor) -> Tensor:
        result = torch.empty_like(hidden)
        gate, *up = hidden.chunk(self.parts, dim=-1)
        grad_gate, *grad_up = result.chunk(self.parts, dim=-1)
        if up:
            torch.mul(grad, opened, out=grad_up[0])
            grad = torch.mul(grad, up[0], out=grad_gate)
        ACTIVATIONS[self.activation].backward(grad, gate, grad_input=grad_gate)
        return result


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, unit: Unit) -> Tensor:
        ctx.unit = unit
        ctx.save_for_backward(hidden)
        return unit.plain(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (hidden,), unit = ctx.saved_tensors, ctx.unit
        opened = ACTIVATIONS[unit.activation].forward(hidden.chunk(unit.parts, dim=-1)[0])
        return unit.backward(grad, hidden, opened), None


def activate(hidden: Tensor, unit: Unit) -> Tensor:
    """`unit.plain`, keeping only its input for the backward pass."""
    return unit.plain(hidden) if torch.compiler.is_compiling() else _Activate.apply(hidden, unit)
