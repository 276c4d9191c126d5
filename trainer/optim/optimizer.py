"""Builds the optimizer."""

from typing import Any

import torch
from torch import nn

from trainer.config.optimizer import OptimizerConfig
from trainer.patterns import is_within, select


def select_undecayed(model: nn.Module, config: OptimizerConfig) -> list[str]:
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters()) if name]
    return select("optimizer.no_decay", config.no_decay, names, "module or parameter")


def build_optimizer(model: nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    undecayed = select_undecayed(model, config)
    groups: dict[tuple[float, Any], list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        decay = 0.0 if is_within(name, undecayed) else config.weight_decay
        # One fused call cannot mix plain tensors with sharded ones.
        groups.setdefault((decay, getattr(weight, "device_mesh", None)), []).append(weight)
    params = [{"params": group, "weight_decay": decay} for (decay, _), group in groups.items()]
    if config.kind == "sgd":
        return torch.optim.SGD(params, lr=config.lr, momentum=config.momentum, foreach=True)
    return torch.optim.AdamW(params, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)
