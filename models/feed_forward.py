"""A feed-forward layer that every token passes: a dense layer's, or an MoE's shared experts."""

from torch import Tensor, nn

from models.basic import Linear
from models.config import ModelConfig
from models.kernels.activations import ACTIVATIONS


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, width: int, *, output_gate: bool = False) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.activation = ACTIVATIONS[config.moe.activation].forward
        self.gate_proj = Linear(width=width, hidden=hidden) if config.moe.gated else None
        self.up_proj = Linear(width=width, hidden=hidden)
        self.down_proj = Linear(hidden=hidden, width=width)
        self.output_gate = Linear(choice=1, hidden=hidden) if output_gate else None

    def forward(self, x: Tensor) -> Tensor:
        """[..., H] -> [..., H]"""
        if self.gate_proj is None:
            out = self.down_proj(self.activation(self.up_proj(x)))
        else:
            out = self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))
        return out if self.output_gate is None else out * self.output_gate(x).sigmoid()
