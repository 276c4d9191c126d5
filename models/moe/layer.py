"""The MoE feed-forward layer."""

from torch import Tensor, nn
from torch.profiler import record_function

from meshmoe.models.config import ModelConfig
from meshmoe.models.context import PassContext
from meshmoe.models.layers.feed_forward import FeedForward
from meshmoe.models.moe.experts import Experts
from meshmoe.models.moe.router import make_router


class MoE(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.router = make_router(config, layer)
        self.experts = Experts(config)
        moe, self.shared = config.moe, None
        if moe.num_shared_experts:
            width = config.shared_width
            self.shared = FeedForward(config, width, output_gate=moe.shared_expert_gate)

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        """[B, S, H] -> [B, S, H]"""
        with record_function("router"):
            expert_ids, weights = self.router(x, context)
        rows = (tensor.flatten(0, 1) for tensor in (x, expert_ids, weights))
        with record_function("experts"):
            return self.experts(*rows, self.shared).view(x.shape)
