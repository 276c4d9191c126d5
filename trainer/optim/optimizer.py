"""The optimizer: this rank's shards, each under its update rule. It never waits for the device."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from meshmoe.models.layers.parameters import ParameterSpec
from meshmoe.trainer.config.optimizer import OptimizerConfig
from meshmoe.trainer.config.patterns import is_within, select
from meshmoe.trainer.optim.muon import Muon
from meshmoe.trainer.optim.rules import AdamW, Rule, Sgd
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.shards import ParameterShard

Kind = Literal["adamw", "sgd", "muon"]


def select_undecayed(model: nn.Module, config: OptimizerConfig) -> list[str]:
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters()) if name]
    return select("optimizer.no_decay", config.no_decay, names, "module or parameter")


def weight_decays(model: nn.Module, config: OptimizerConfig) -> dict[str, float]:
    undecayed = select_undecayed(model, config)
    names = (name for name, _ in model.named_parameters())
    return {name: 0.0 if is_within(name, undecayed) else config.weight_decay for name in names}


def rule_for(spec: ParameterSpec, config: OptimizerConfig) -> Kind:
    """Muon is for maps between hidden spaces: not norms, embeddings, the head or routers."""
    if config.kind == "muon" and (len(spec.axes) < 2 or {"vocabulary", "choice"} & set(spec.axes)):
        return "adamw"
    return config.kind


def state_names(spec: ParameterSpec, config: OptimizerConfig) -> tuple[str, ...]:
    """The tensors, each in the parameter's shape, that its rule keeps."""
    kind = rule_for(spec, config)
    if kind == "adamw":
        return "exp_avg", "exp_avg_sq"
    return ("momentum",) if config.momentum else ()


class Optimizer:
    def __init__(
        self,
        shards: Sequence[ParameterShard],
        decays: Mapping[str, float],
        config: OptimizerConfig,
        meshes: Meshes,
        dtype: torch.dtype,
    ) -> None:
        """`dtype` is that of the run's computation."""
        # Made now, so that a model that does not fit fails before its first step.
        self.state = {
            shard.name: {
                key: torch.zeros_like(shard.weight) for key in state_names(shard.spec, config)
            }
            for shard in shards
        }
        self.updates = torch.zeros((), device=meshes.device)  # steps that were not skipped
        groups: dict[tuple[Kind, float, torch.device], list[ParameterShard]] = {}
        for shard in shards:
            key = rule_for(shard.spec, config), decays[shard.name], shard.weight.device
            groups.setdefault(key, []).append(shard)
        self.rules: list[Rule] = []
        for (kind, decay, _), members in groups.items():
            common = members, [self.state[shard.name] for shard in members], decay, config
            if kind == "muon":
                self.rules.append(Muon(*common, meshes, dtype))
            else:
                self.rules.append((AdamW if kind == "adamw" else Sgd)(*common))

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor, skipped: Tensor) -> None:
        """Descend the gradients over `divisor`. Where `skipped` is true, nothing changes."""
        self.updates += ~skipped
        for rule in self.rules:
            device = rule.shards[0].weight.device
            scalars = (
                value.to(device, torch.float32) for value in (divisor, skipped, self.updates)
            )
            rule.step(lr, *scalars)
