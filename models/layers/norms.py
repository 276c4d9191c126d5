"""RMSNorm, and its fusion with the residual add before it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from meshmoe.models.config import KernelsConfig
from meshmoe.models.kernels.norms import add_rms_norm, rms_norm
from meshmoe.models.layers.module import Module, ParallelStyle, call, runs_only

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime

FUSING_KERNELS = "triton", "compiled"


class RMSNorm(Module):
    """Normalises the last dimension by its root mean square (Zhang and Sennrich, 2019)."""

    parallel_style = ParallelStyle(tensor="norm", has_cheap_op=True)
    weight: Tensor

    def __init__(self, eps: float, **size: int) -> None:
        """`size` names the normalised axis, as in `hidden=4096`."""
        super().__init__()
        self.eps = eps
        self.declare("weight", size, constant=1.0)
        self.kernels = KernelsConfig()
        self.run_cheap: Callable[..., Tensor] = call

    def bind_runtime(self, runtime: "Runtime") -> None:
        self.run_cheap = runtime.run_cheap

    def forward(self, x: Tensor) -> Tensor:
        return self.run_cheap(rms_norm, x, self.weight.to(x.dtype), self.eps, self.kernels.norm)


def add_and_norm(x: Tensor, update: Tensor, norm: RMSNorm) -> tuple[Tensor, Tensor]:
    """Return x + update and its norm, from one kernel if `norm` has one and need not be called."""
    fusable = runs_only(norm, RMSNorm.forward) and norm.run_cheap is call
    if fusable and norm.kernels.norm in FUSING_KERNELS and x.dtype == update.dtype:
        return add_rms_norm(x, update, norm.weight.to(x.dtype), norm.eps, norm.kernels.norm)
    x = x + update
    return x, norm(x)
