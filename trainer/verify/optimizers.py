"""The optimizers' plain twins: torch's own, and Muon one whole matrix after another."""

from typing import Any

import torch
from torch import Tensor, nn

from meshmoe.models.layers.parameters import parameter_specs
from meshmoe.trainer.config.optimizer import OptimizerConfig
from meshmoe.trainer.optim import muon
from meshmoe.trainer.optim.optimizer import rule_for, weight_decays


def _orthogonal(matrix: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    x = (matrix / matrix.norm().clamp(min=muon.LEAST_NORM)).to(dtype)
    a, b, c = muon.COEFFICIENTS
    for _ in range(muon.STEPS):
        cubed = x @ x.T @ x
        x = a * x + b * cubed + c * (cubed @ x.T @ x)
    return x


class _PlainMuon(torch.optim.Optimizer):
    """torch's takes no stack of matrices, and always iterates in bf16."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            (weight,), beta, lr = group["params"], group["momentum"], group["lr"]
            momentum = beta * self.state[weight].get("momentum", 0) + (1 - beta) * weight.grad
            self.state[weight]["momentum"] = momentum
            direction = beta * momentum + (1 - beta) * weight.grad
            weight *= 1 - lr * group["weight_decay"]
            shape, squared_error = weight.shape[-2:], 0.0
            rate = lr * muon.UPDATE_RMS * max(shape) ** 0.5
            for matrix, way in zip(
                weight.view(-1, *shape), direction.view(-1, *shape), strict=True
            ):
                matrix -= rate * (update := _orthogonal(way))
                if (dtype := group["dtype"]) != torch.float32:
                    squared_error += float((_orthogonal(way, dtype) - update).square().sum())
            self.state[weight]["rounding"] = rate * squared_error**0.5


def plain_optimizers(
    model: nn.Module, config: OptimizerConfig, dtype: torch.dtype = torch.float32
) -> list[torch.optim.Optimizer]:
    specs, decays = parameter_specs(model), weight_decays(model, config)
    groups: dict[str, list[dict[str, Any]]] = {}
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        group = {"params": [weight], "weight_decay": decays[name]}
        groups.setdefault(rule_for(specs[name], config), []).append(group)

    def build(kind: str) -> torch.optim.Optimizer:
        if kind == "adamw":
            return torch.optim.AdamW(groups[kind], betas=config.betas, eps=config.eps)
        if kind == "sgd":
            return torch.optim.SGD(groups[kind], momentum=config.momentum)
        return _PlainMuon(groups[kind], {"momentum": config.momentum, "dtype": dtype})

    return [build(kind) for kind in groups]
