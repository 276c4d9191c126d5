"""A feed-forward layer that every token passes: a dense layer's, or an MoE's shared experts."""

from torch import Tensor

from meshmoe.models.basic import Linear, Pointwise, project_together
from meshmoe.models.config import ModelConfig
from meshmoe.models.kernels.activations import Unit, activate


class FeedForward(Pointwise):
    def __init__(self, config: ModelConfig, width: int, *, output_gate: bool = False) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.unit = Unit(config.moe.activation, 1 + config.moe.gated)
        self.gate_proj = Linear(width=width, hidden=hidden) if config.moe.gated else None
        self.up_proj = Linear(width=width, hidden=hidden)
        self.down_proj = Linear(hidden=hidden, width=width)
        self.output_gate = Linear(choice=1, hidden=hidden) if output_gate else None

    def forward(self, x: Tensor) -> Tensor:
        """[..., H] -> [..., H]"""
        if self.gate_proj is None:
            hidden = self.up_proj(x)
        else:
            hidden = project_together(x, self.gate_proj, self.up_proj)
        out = self.down_proj(self.run_cheap(activate, hidden, self.unit))
        return out if self.output_gate is None else out * self.output_gate(x).sigmoid()
