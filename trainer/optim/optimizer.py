"""The sharded optimizer: assigns an update rule and a weight decay to each of this rank's shards.

A rank holds optimizer state only for its local shards, as in ZeRO (Rajbhandari et al., 2020). The
rule depends on the axes that a parameter declares, and the weight decay on the config's patterns.
Neither depends on the class of a module, so a user's layers are treated like the built-in ones.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from meshmoe.models.layers.module import ParameterSpec
from meshmoe.models.layers.parameters import parameter_specs
from meshmoe.models.vision.encoder import is_vision
from meshmoe.trainer.config.patterns import is_within, select
from meshmoe.trainer.config.train import OptimizerConfig
from meshmoe.trainer.optim.muon import Muon
from meshmoe.trainer.optim.rules import AdamW, Sgd, UpdateRule
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.placement import ParameterShard

RuleName = Literal["adamw", "sgd", "muon"]


def select_no_decay(model: nn.Module, config: OptimizerConfig) -> list[str]:
    """Return the names of the modules and parameters that `optimizer.no_decay` matches."""
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters()) if name]
    return select("optimizer.no_decay", config.no_decay, names, "module or parameter")


def weight_decays(model: nn.Module, config: OptimizerConfig) -> dict[str, float]:
    """Return the weight decay of each parameter, by name."""
    no_decay = select_no_decay(model, config)
    return {
        name: config.weight_decay if spec.decays and not is_within(name, no_decay) else 0.0
        for name, spec in parameter_specs(model).items()
    }


def rule_for(spec: ParameterSpec, config: OptimizerConfig) -> RuleName:
    """Return the update rule for a parameter.

    Muon is only for the hidden layers' matrices. Norms, biases, convolutions, the embedding, the
    head and the routers fall back to AdamW.
    """
    is_hidden_matrix = spec.is_matrix and not {"vocabulary", "choice"} & set(spec.axes)
    if config.kind == "muon" and not is_hidden_matrix:
        return "adamw"
    return config.kind


def state_names(spec: ParameterSpec, config: OptimizerConfig) -> tuple[str, ...]:
    """Return the names of a parameter's optimizer states, each of which has its shape."""
    if rule_for(spec, config) == "adamw":
        return "exp_avg", "exp_avg_sq"
    return ("momentum",) if config.momentum else ()


class Optimizer:
    """Updates this rank's parameter shards, without ever making the host wait for the device.

    `decays` is the result of `weight_decays`. `dtype` is the compute dtype, in which Muon iterates.
    A vision encoder's shards lie on `vision_meshes`.
    """

    def __init__(
        self,
        shards: Sequence[ParameterShard],
        decays: Mapping[str, float],
        config: OptimizerConfig,
        meshes: Meshes,
        dtype: torch.dtype,
        vision_meshes: Meshes | None = None,
    ) -> None:
        # Allocate the state now, so that a model that does not fit fails before its first step.
        self.state = {
            shard.name: {
                key: torch.zeros_like(shard.weight) for key in state_names(shard.spec, config)
            }
            for shard in shards
        }
        self.updates = torch.zeros((), device=meshes.device)  # counts steps that were not skipped

        groups: dict[tuple[RuleName, float, torch.device, bool], list[ParameterShard]] = {}
        for shard in shards:
            key = rule_for(shard.spec, config), decays[shard.name], shard.weight.device
            groups.setdefault((*key, is_vision(shard.name)), []).append(shard)
        self.rules: list[UpdateRule] = []
        self._vision_lr_ratio = config.vision_lr / config.lr if config.vision_lr else 1.0
        for (rule, decay, _, of_vision), group in groups.items():
            states = [self.state[shard.name] for shard in group]
            if rule == "muon":
                own = vision_meshes if of_vision and vision_meshes else meshes
                self.rules.append(Muon(group, states, decay, config, own, dtype))
            elif rule == "adamw":
                self.rules.append(AdamW(group, states, decay, config))
            else:
                self.rules.append(Sgd(group, states, decay, config))

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor, skipped: Tensor) -> None:
        """Update the weights with `grad / divisor`. If `skipped` is true, change nothing.

        `divisor` undoes the loss scale and clips. Both tensors are scalars on the device.
        """
        self.updates += ~skipped
        for rule in self.rules:
            device = rule.shards[0].weight.device  # the host, under FSDP's CPU offload
            scalars = (
                value.to(device, torch.float32) for value in (divisor, skipped, self.updates)
            )
            ratio = self._vision_lr_ratio if is_vision(rule.shards[0].name) else 1.0
            rule.step(lr * ratio, *scalars)
