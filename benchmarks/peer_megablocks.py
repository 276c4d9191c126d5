"""MegaBlocks as a baseline: its dropless MoE layer, with its router and load-balancing loss."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from meshmoe.models.config import ModelConfig


def dropless_copy(block: Any, config: ModelConfig, *, balances: bool) -> Any:
    """Return a dMoE with the weights of one of transformers' fp32 MoE blocks.

    If it `balances`, every forward pass must be followed by `take_balance_loss`.
    """
    from megablocks import Arguments, dMoE

    moe, layers = config.moe, len(config.moe_layers)
    arguments = Arguments(
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.expert_width,
        num_layers=layers,
        moe_num_experts=moe.num_experts,
        moe_top_k=moe.top_k,
        moe_normalize_expert_weights=1 if moe.renormalizes else None,
        # Its loss is a mean over the layers, and ours a sum.
        moe_loss_weight=moe.balance_weight * layers if balances else 0,
        mlp_type="glu",
        mlp_impl="grouped",  # "sparse" refuses triton 3.2 and later
        activation_fn=F.silu,
        bias=False,
        fp16=False,
        device=block.gate.weight.device,
    )
    layer = dMoE(arguments)
    mlp, (gate, up) = layer.experts.mlp, block.experts.gate_up_proj.chunk(2, dim=1)
    with torch.no_grad():
        layer.router.layer.weight.copy_(block.gate.weight)
        for target, source in ((mlp.w1, gate), (mlp.v1, up), (mlp.w2, block.experts.down_proj.mT)):
            target.copy_(source.flatten(0, 1))
    return layer


def take_balance_loss(model: torch.nn.Module) -> Tensor | float:
    """Return the load-balancing loss, and clear the global list in which MegaBlocks collects it."""
    from megablocks import dMoE
    from megablocks.layers import moe

    layer: Any = next(module for module in model.modules() if isinstance(module, dMoE))
    loss = moe.batched_load_balancing_loss(layer.router.args)
    moe.clear_load_balancing_loss()
    return loss
