"""Reference optimizers: torch's AdamW and SGD, and a Muon that takes one matrix at a time.

They share constants and the assignment of parameters with `trainer.optim`, but no update code.
"""

from typing import Any

import torch
from torch import Tensor, nn

from meshmoe.models.layers.parameters import parameter_specs
from meshmoe.models.vision.encoder import is_vision
from meshmoe.trainer.config.train import OptimizerConfig
from meshmoe.trainer.optim import muon
from meshmoe.trainer.optim.optimizer import rule_for, weight_decays


def reference_optimizers(
    model: nn.Module, config: OptimizerConfig, dtype: torch.dtype = torch.float32
) -> list[torch.optim.Optimizer]:
    """Return an optimizer for each update rule that the model's trainable parameters use.

    All of them update in fp32. `dtype` is the precision whose rounding error Muon measures.
    """
    specs, decays = parameter_specs(model), weight_decays(model, config)
    groups: dict[str, list[dict[str, Any]]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            ratio = config.vision_lr / config.lr if config.vision_lr and is_vision(name) else 1.0
            group = {"params": [weight], "weight_decay": decays[name], "lr_ratio": ratio}
            groups.setdefault(rule_for(specs[name], config), []).append(group)

    def build(rule: str) -> torch.optim.Optimizer:
        if rule == "adamw":
            return torch.optim.AdamW(groups[rule], betas=config.betas, eps=config.eps)
        if rule == "sgd":
            return torch.optim.SGD(groups[rule], momentum=config.momentum)
        return _ReferenceMuon(groups[rule], {"momentum": config.momentum, "dtype": dtype})

    return [build(rule) for rule in groups]


class _ReferenceMuon(torch.optim.Optimizer):
    """Muon in fp32. `torch.optim.Muon` takes no stack of experts, and always iterates in bf16.

    After a step, `state[weight]["rounding"]` is the L2 distance by which iterating in the group's
    `dtype` would have changed the update.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            (weight,) = group["params"]
            state, beta, lr = self.state[weight], group["momentum"], group["lr"]
            state["momentum"] = beta * state.get("momentum", 0) + (1 - beta) * weight.grad
            nesterov = beta * state["momentum"] + (1 - beta) * weight.grad
            weight *= 1 - lr * group["weight_decay"]

            shape = weight.shape[-2:]
            step_size = lr * muon.UPDATE_RMS * max(shape) ** 0.5
            squared_error = 0.0
            matrices, directions = weight.view(-1, *shape), nesterov.view(-1, *shape)
            for matrix, direction in zip(matrices, directions, strict=True):
                update = _newton_schulz(direction, torch.float32)
                matrix -= step_size * update
                if group["dtype"] != torch.float32:
                    rounded = _newton_schulz(direction, group["dtype"])
                    squared_error += float((rounded - update).square().sum())
            state["rounding"] = step_size * squared_error**0.5


def _newton_schulz(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    x = (matrix / matrix.norm().clamp(min=muon.MIN_NORM)).to(dtype)
    a, b, c = muon.NS_COEFFICIENTS
    for _ in range(muon.NS_STEPS):
        cubed = x @ x.T @ x
        x = a * x + b * cubed + c * (cubed @ x.T @ x)
    return x
