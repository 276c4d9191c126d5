"""The MoE feed-forward layer."""

from torch import Tensor, nn

from models.config import ModelConfig
from models.context import PassContext
from models.moe.experts import Experts
from models.moe.router import Router


class MoE(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.router = Router(config, layer)
        self.experts = Experts(config)

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        """[B, S, H] -> [B, S, H]"""
        expert_ids, weights = self.router(x, context)
        out = self.experts(x.flatten(0, 1), expert_ids.flatten(0, 1), weights.flatten(0, 1))
        return out.view(x.shape)
