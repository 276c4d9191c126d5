"""The MLP of a dense layer, which also serves as an MoE layer's shared experts."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from meshmoe.models.config import ModelConfig
from meshmoe.models.kernels.activations import GLU, activate
from meshmoe.models.kernels.fp8.cast import Fp8Cast
from meshmoe.models.layers.linear import Linear, project_together
from meshmoe.models.layers.module import CompileRegion, Module, ParallelStyle, call

if TYPE_CHECKING:
    from meshmoe.models.runtime import Runtime


class FeedForward(Module):
    """An MLP of this `width`: SwiGLU (Shazeer, 2020) by default. [..., H] -> [..., H]"""

    parallel_style = ParallelStyle(tensor="mlp", compile=CompileRegion(), has_cheap_op=True)

    def __init__(self, config: ModelConfig, width: int, *, output_gate: bool = False) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.glu = GLU(config.moe.activation, 2 if config.moe.gated else 1)
        self.gate_proj = Linear(width=width, hidden=hidden) if config.moe.gated else None
        self.up_proj = Linear(width=width, hidden=hidden)
        self.down_proj = Linear(hidden=hidden, width=width)
        self.output_gate = Linear(choice=1, hidden=hidden) if output_gate else None
        self.run_cheap: Callable[..., Tensor] = call
        self.fp8: Fp8Cast | None = (
            None  # the cast that the GLU fuses, for the FP8 matmuls around it
        )

    def bind_runtime(self, runtime: "Runtime") -> None:
        self.run_cheap = runtime.run_cheap

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            hidden = self.up_proj(x)
        else:
            hidden = project_together(x, self.gate_proj, self.up_proj)
        out = self.down_proj(self.run_cheap(activate, hidden, self.glu, self.fp8))
        return out if self.output_gate is None else out * self.output_gate(x).sigmoid()
