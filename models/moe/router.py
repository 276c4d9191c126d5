"""Chooses each token's experts."""

from torch import Tensor
from torch.nn import functional as F

from models.config import ModelConfig
from models.context import PassContext, RouterReport
from models.moe import balance
from models.parameters import SpecModule


class Router(SpecModule):
    weight: Tensor

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.moe = config.moe
        self.layer = layer
        self.layer_share = 1 / config.num_layers  # the losses are means over layers
        self.pool_counts: balance.CountPool = balance.per_sequence
        self.declare("weight", {"choice": self.moe.num_experts, "hidden": config.hidden_size})

    def forward(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor]:
        """[B, S, H] -> expert ids and their weights, each [B, S, K]"""
        moe, real = self.moe, context.real
        logits = F.linear(x.float(), self.weight.float())
        scores = logits.softmax(-1)
        best, choices = scores.detach().topk(moe.top_k)
        gap = None
        if (forced := context.forced_choices.get(self.layer)) is not None:
            gap = (best[..., -1:] - scores.detach().gather(-1, forced)).max()
            choices = forced
        weights = scores.gather(-1, choices)
        if moe.top_k > 1:  # a lone weight would become 1, and the router would learn nothing
            weights = weights / weights.sum(-1, keepdim=True)

        counts = balance.count_choices(choices, real, moe.num_experts)
        uneven = balance.balance_loss(scores, self.pool_counts(counts), real)
        large = balance.z_loss(logits, real)
        context.reports[self.layer] = RouterReport(
            choices, counts.sum(0), uneven.detach(), large.detach(), gap
        )
        loss = moe.balance_loss_weight * uneven + moe.z_loss_weight * large
        scale = self.layer_share * context.router_loss_scale
        return choices, balance.attach_loss(weights, loss * scale)
