"""A model of your own, from meshmoe's parts and torch's. From this folder:

meshmoe train --config-dir conf model=side_by_side parallel=tp2_ep2_fsdp
"""

import torch
from torch import Tensor, nn

from meshmoe import Decoder, ModelConfig, MoE, PassContext, Span, make_attention


class ParallelLayer(nn.Module):
    """Attention and experts read the same input, and a learnt gate mixes their outputs."""

    def __init__(self, config: ModelConfig, layer: int, gain: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.hidden_size)
        self.attention = make_attention(config, layer)
        self.moe = MoE(config, layer)
        self.gate = nn.Linear(config.hidden_size, 2)
        self.gain = nn.Parameter(torch.full([config.hidden_size], float(gain)))

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        normed = self.norm(x)
        first, second = self.gate(normed).sigmoid().split(1, -1)
        mixed = first * self.attention(normed, context) + second * self.moe(normed, context)
        return x + self.gain * mixed


class ParallelModel(Decoder):
    def __init__(self, config: ModelConfig, span: Span | None = None, gain: float = 1.0) -> None:
        self.gain = gain
        super().__init__(config, span)

    def make_layer(self, layer: int) -> nn.Module:
        return ParallelLayer(self.config, layer, self.gain)
