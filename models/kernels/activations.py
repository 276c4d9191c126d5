"""Activations and gated linear units (GLU; Shazeer, 2020), with hand-written derivatives."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.kernels.fp8.cast import Fp8Cast

_aten = torch.ops.aten


class Activation(NamedTuple):
    """An elementwise function and its derivative."""

    forward: Callable[[Tensor], Tensor]
    backward: Callable[..., Tensor]  # (grad_output, input, grad_input=where to write)


# gpt-oss's GLU is gate x sigmoid(ALPHA x gate) x (up + 1), with both inputs clamped to LIMIT.
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0


def _squared_relu_backward(grad: Tensor, x: Tensor, grad_input: Tensor) -> Tensor:
    return torch.mul(grad, F.relu(x).mul_(2), out=grad_input)


def _clamped_gate(x: Tensor) -> Tensor:
    x = x.clamp(max=SWIGLU_LIMIT)
    return x * torch.sigmoid(x * SWIGLU_ALPHA)


def _clamped_gate_backward(grad: Tensor, x: Tensor, grad_input: Tensor) -> Tensor:
    _aten.silu_backward.grad_input(grad, x * SWIGLU_ALPHA, grad_input=grad_input)
    return _zero_outside(grad_input, x, -math.inf, SWIGLU_LIMIT)


def _clamped_up_backward(grad: Tensor, x: Tensor, grad_input: Tensor) -> Tensor:
    return _zero_outside(grad_input.copy_(grad), x, -SWIGLU_LIMIT, SWIGLU_LIMIT)


def _zero_outside(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return _aten.hardtanh_backward.grad_input(grad, x, low, high, grad_input=grad)


ACTIVATIONS = {
    "silu": Activation(F.silu, _aten.silu_backward.grad_input),
    "gelu": Activation(F.gelu, _aten.gelu_backward.grad_input),
    "relu": Activation(F.relu, partial(_aten.threshold_backward.grad_input, threshold=0)),
    "gelu_tanh": Activation(
        partial(F.gelu, approximate="tanh"),
        partial(_aten.gelu_backward.grad_input, approximate="tanh"),
    ),
    "relu2": Activation(lambda x: F.relu(x).square(), _squared_relu_backward),
    "clamped_swiglu": Activation(_clamped_gate, _clamped_gate_backward),
}
# What a GLU applies to its other input, where that is not the identity.
_UP_ACTIVATIONS = {
    "clamped_swiglu": Activation(
        lambda x: x.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1, _clamped_up_backward
    )
}


class GLU(NamedTuple):
    """The nonlinearity between an MLP's up- and down-projection: [..., parts x W] -> [..., W]."""

    activation: str
    parts: int  # 2: activation(gate) * up; 1: the activation alone

    def forward(self, hidden: Tensor) -> Tensor:
        return self.forward_with_gate(hidden)[0]

    def forward_with_gate(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and activation(gate), which `backward` takes."""
        gate, *up = hidden.chunk(self.parts, dim=-1)
        activated_gate = ACTIVATIONS[self.activation].forward(gate)
        return activated_gate * self._up(up[0]) if up else activated_gate, activated_gate

    def _up(self, up: Tensor) -> Tensor:
        activation = _UP_ACTIVATIONS.get(self.activation)
        return up if activation is None else activation.forward(up)

    def backward(self, grad: Tensor, hidden: Tensor, activated_gate: Tensor) -> Tensor:
        """Return the gradient of `hidden`."""
        grad_hidden = torch.empty_like(hidden)
        gate, *up = hidden.chunk(self.parts, dim=-1)
        grad_gate, *grad_up = grad_hidden.chunk(self.parts, dim=-1)
        if up:
            torch.mul(grad, activated_gate, out=grad_up[0])
            if activation := _UP_ACTIVATIONS.get(self.activation):
                activation.backward(grad_up[0], up[0], grad_input=grad_up[0])
            grad = torch.mul(grad, self._up(up[0]), out=grad_gate)
        ACTIVATIONS[self.activation].backward(grad, gate, grad_input=grad_gate)
        return grad_hidden


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, glu: GLU) -> Tensor:
        ctx.glu = glu
        ctx.save_for_backward(hidden)
        return glu.forward(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (hidden,), glu = ctx.saved_tensors, ctx.glu
        gate = hidden.chunk(glu.parts, dim=-1)[0]
        return glu.backward(grad, hidden, ACTIVATIONS[glu.activation].forward(gate)), None


def activate(hidden: Tensor, glu: GLU, fp8: Fp8Cast | None = None) -> Tensor:
    """Apply `glu`, and save only its input for the backward pass. It may fuse the cast `fp8`."""
    if fp8 is not None and fp8.uses_triton:
        from meshmoe.models.kernels.triton.fp8_glu import activate_and_cast

        return activate_and_cast(hidden, glu, fp8)
    return glu.forward(hidden) if torch.compiler.is_compiling() else _Activate.apply(hidden, glu)
