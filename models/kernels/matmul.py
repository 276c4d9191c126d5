"""The matmuls of linear layers and experts: forward, dgrad and wgrad.

Every `Linear` and every `Experts` module has a `Matmul`, and computes only through it, fused
projections included. A converter (`meshmoe.models.build.convert`) changes how a model computes by
replacing those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.kernels import rehearsal
from meshmoe.models.kernels.cpu.gemm import gemm
from meshmoe.models.kernels.cpu.matvec import linear_or_matvec
from meshmoe.models.kernels.nf4 import Nf4Layout
from meshmoe.models.kernels.wgrad import DeferredWgrads, WeightGradients


@dataclass(frozen=True)
class Matmul:
    """How a layer reads its weight, and the three GEMMs that it runs with it.

    Without `offsets`, a weight is [out, in]. With them it is a stack [E, out, in], the inputs are
    rows sorted by expert, `offsets` [E] holds each expert's end row, and the GEMM is grouped.
    """

    deferred: DeferredWgrads | None = None  # where the wgrads wait, if they are not run at once

    def weight(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the weight to compute with, differentiably, from the module's parameter."""
        return stored.to(dtype)

    def values(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the result of `weight` as a plain matrix, for a kernel with GEMMs of its own."""
        return weight

    def forward(self, x: Tensor, weight: Tensor, offsets: Tensor | None = None) -> Tensor:
        """Return the output: [..., in] -> [..., out]."""
        if offsets is None:
            return gemm(x, weight.T)
        return rehearsal.grouped_mm(x, weight.mT, offsets)

    def dgrad(self, grad: Tensor, weight: Tensor, offsets: Tensor | None = None) -> Tensor:
        """Return the gradient of the input: [..., out] -> [..., in]."""
        if offsets is None:
            return gemm(grad, weight)
        return rehearsal.grouped_mm(grad, weight, offsets)

    def wgrad(self, grad: Tensor, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        """Return the gradient of the weight, from `grad` [T, out] and `x` [T, in]."""
        if offsets is None:
            return grad.T @ x
        return rehearsal.grouped_mm(grad.T, x, offsets)

    def has_standard_gemms(self) -> bool:
        """Return whether a kernel may run GEMMs of its own in place of these."""
        cls = type(self)
        return (
            cls.forward is Matmul.forward
            and cls.dgrad is Matmul.dgrad
            and cls.wgrad is Matmul.wgrad
        )


STANDARD_MATMUL = Matmul()


@dataclass(frozen=True)
class FrozenMatmul(Matmul):
    """For a frozen weight that is stored in NF4, or in another dtype than it computes in.

    Each GEMM converts it again, so only the stored form is saved for the backward pass.
    """

    nf4: Nf4Layout | None = None

    def weight(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        return stored

    def values(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return weight.to(dtype) if self.nf4 is None else self.nf4.unpack(weight, dtype)

    def forward(self, x: Tensor, weight: Tensor, offsets: Tensor | None = None) -> Tensor:
        return Matmul.forward(self, x, self.values(weight, x.dtype), offsets)

    def dgrad(self, grad: Tensor, weight: Tensor, offsets: Tensor | None = None) -> Tensor:
        return Matmul.dgrad(self, grad, self.values(weight, grad.dtype), offsets)


def _concatenated(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(weights)) if len(weights) > 1 else weights[0]


class _FusedLinear(torch.autograd.Function):
    """Concatenates the weights again in backward: a saved copy would outlive FSDP's reshard."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matmul: Matmul, deferred: WeightGradients | None, *weights: Tensor
    ) -> Tensor:
        ctx.matmul, ctx.deferred = matmul, deferred
        ctx.save_for_backward(x, *weights)
        return matmul.forward(x, _concatenated(weights))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), matmul = ctx.saved_tensors, ctx.matmul
        sizes = [len(weight) for weight in weights]

        def compute_wgrads() -> Sequence[Tensor]:
            return matmul.wgrad(grad.flatten(0, -2), x.flatten(0, -2)).split(sizes)

        wgrads: Sequence[Tensor | None] = [None] * len(weights)
        if any(ctx.needs_input_grad[3:]):
            wgrads = compute_wgrads() if ctx.deferred is None else ctx.deferred(compute_wgrads)
        return matmul.dgrad(grad, _concatenated(weights)), None, None, *wgrads


def fused_linear(x: Tensor, *weights: Tensor, matmul: Matmul = STANDARD_MATMUL) -> Tensor:
    """Project x [..., H] by each weight [n, H] in one GEMM, and return the outputs concatenated."""
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *weights))):
        if len(weights) > 1 and x.shape[:-1].numel() < x.shape[-1]:
            # For a few tokens, as in decoding, joining the weights would cost more than the GEMM.
            return torch.cat([linear(x, weight, matmul) for weight in weights], -1)
        # Here dynamo would call `_FusedLinear.forward` without its `ctx`.
        return matmul.forward(x, _concatenated(weights))
    deferred = None
    # A compiled backward pass is one graph, from which no wgrad can be split off.
    if matmul.deferred is not None and not torch.compiler.is_compiling():
        deferred = WeightGradients(matmul.deferred, *weights)
    return _FusedLinear.apply(x, matmul, deferred, *weights)


def linear(x: Tensor, weight: Tensor, matmul: Matmul = STANDARD_MATMUL) -> Tensor:
    """Return x @ weight.T through `matmul`."""
    if matmul.deferred is None and matmul.has_standard_gemms():
        return linear_or_matvec(x, weight)
    return fused_linear(x, weight, matmul=matmul)


class _UpcastLinear(torch.autograd.Function):
    """Computes in fp32, but saves the low-precision inputs and not their fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.float() @ weight.float().T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad_weight = grad.flatten(0, -2).T @ x.flatten(0, -2).float()
        return (grad @ weight.float()).to(x.dtype), grad_weight.to(weight.dtype)


class _Fp32Output(torch.autograd.Function):
    """A 16-bit matmul that returns its fp32 accumulator. Only CUDA has one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        return grad @ weight, grad.T @ x


def fp32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return x @ weight.T in fp32, never rounded to the inputs' precision. Routers use it."""
    if x.dtype == torch.float32:
        return F.linear(x, weight.float())
    if x.is_cuda and x.dtype == weight.dtype and not torch.compiler.is_compiling():
        return _Fp32Output.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    return _UpcastLinear.apply(x, weight)
