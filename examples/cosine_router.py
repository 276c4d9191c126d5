"""A router of your own, with a parameter, state, a loss and a metric. From this folder:

meshmoe train --config-dir conf router=cosine parallel=ep2_fsdp
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meshmoe import ModelConfig, Router


class CosineRouter(Router):
    """Scores by angle, at a learnt sharpness, and steers tokens away from busy experts."""

    metrics = ("confidence",)
    load: Tensor

    def __init__(
        self, config: ModelConfig, layer: int, sharpness: float = 5.0, entropy_weight: float = 0.01
    ) -> None:
        super().__init__(config, layer)
        self.entropy_weight = entropy_weight
        self.sharpness = nn.Parameter(torch.tensor([float(sharpness)]))
        self.register_buffer("load", torch.ones(config.moe.num_experts))

    def logits(self, x: Tensor) -> Tensor:
        directions = F.normalize(self.weight.float(), dim=-1)
        return F.normalize(x.float(), dim=-1) @ directions.T * self.sharpness.float()

    def preference(self, scores: Tensor) -> Tensor:
        return scores / self.load.sqrt()

    def token_loss(self, x: Tensor, logits: Tensor) -> Tensor:
        return -self.entropy_weight * (logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)

    def token_metrics(self, x: Tensor, logits: Tensor) -> dict[str, Tensor]:
        return {"confidence": logits.softmax(-1).amax(-1)}

    def update(self, counts: Tensor, metrics: Mapping[str, Tensor]) -> None:
        self.load.lerp_(counts / counts.float().mean(), 0.1)
