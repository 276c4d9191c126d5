"""RMSNorm and LayerNorm, and RMSNorm's fusion with the residual add before it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from meshmoe.models.config import KernelsConfig, ModelConfig
from meshmoe.models.kernels.fp8.cast import Fp8Cast
from meshmoe.models.kernels.norms import add_rms_norm, layer_norm, rms_norm
from meshmoe.models.layers.module import Module, ParallelStyle, call, runs_only

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime

FUSING_KERNELS = "triton", "compiled"


class RMSNorm(Module):
    """Normalises the last dimension by its root mean square (Zhang and Sennrich, 2019)."""

    parallel_style = ParallelStyle(tensor="norm", has_cheap_op=True)
    weight: Tensor

    def __init__(self, eps: float, zero_centered: bool = False, /, **size: int) -> None:
        """`size` names the normalised axis, as in `hidden=4096`."""
        super().__init__()
        self.eps, self.zero_centered = eps, zero_centered
        self.declare("weight", size, constant=0.0 if zero_centered else 1.0)
        self.kernels = KernelsConfig()
        self.fp8: Fp8Cast | None = None  # the cast that a Triton norm fuses, for the next matmul
        self.run_cheap: Callable[..., Tensor] = call

    def bind_runtime(self, runtime: "Runtime") -> None:
        self.run_cheap = runtime.run_cheap

    def scale(self, dtype: torch.dtype) -> Tensor:
        """Return what the normalised values are multiplied by."""
        if self.zero_centered:  # in 16 bits, adding 1 would round most of the weight away
            return self.weight.float() + 1
        return self.weight.to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.run_cheap(
            rms_norm, x, self.scale(x.dtype), self.eps, self.kernels.norm, self.fp8
        )


class LayerNorm(RMSNorm):
    """Also subtracts the mean, and adds a bias (Ba et al., 2016)."""

    bias: Tensor

    def __init__(self, eps: float, **size: int) -> None:
        super().__init__(eps, **size)
        self.declare("bias", size, constant=0.0)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        return self.run_cheap(layer_norm, x, weight, bias, self.eps)


def hidden_norm(config: ModelConfig) -> RMSNorm:
    """Build a norm of the hidden states, of the kind that the config names."""
    if config.norm == "layer":
        return LayerNorm(config.norm_eps, hidden=config.hidden_size)
    return RMSNorm(config.norm_eps, config.norm == "zero_centered_rms", hidden=config.hidden_size)


def add_and_norm(x: Tensor, update: Tensor, norm: RMSNorm) -> tuple[Tensor, Tensor]:
    """Return x + update and its norm, from one kernel if `norm` has one and need not be called."""
    fusable = runs_only(norm, RMSNorm.forward) and norm.run_cheap is call
    if fusable and norm.kernels.norm in FUSING_KERNELS and x.dtype == update.dtype:
        return add_rms_norm(x, update, norm.scale(x.dtype), norm.eps, norm.kernels.norm, norm.fp8)
    x = x + update
    return x, norm(x)
