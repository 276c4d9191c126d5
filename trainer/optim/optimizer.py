"""The sharded optimizer: assigns an update rule and a weight decay to each of this rank's shards.

A rank holds optimizer state only for its local shards, as in ZeRO (Rajbhandari et al., 2020). The
rule depends on the axes that a parameter declares, and the weight decay on the config's patterns.
Neither depends on the class of a module, so a user's layers are treated like the built-in ones.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from meshmoe.models.layers.module import ParameterSpec
from meshmoe.models.layers.parameters import parameter_specs
from meshmoe.models.vision.encoder import is_vision
from meshmoe.trainer.config.patterns import is_within, select
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.train import OptimizerConfig
from meshmoe.trainer.optim.kernels.update import load_kernel
from meshmoe.trainer.optim.muon import Muon
from meshmoe.trainer.optim.offload import StateStreamer, choose_offloaded
from meshmoe.trainer.optim.rules import AdamW, Sgd, UpdateRule
from meshmoe.trainer.optim.shard_state import ShardState
from meshmoe.trainer.optim.state import Stored, zero_state
from meshmoe.trainer.parallel.model import ShardedModel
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


def state_bytes(
    spec: ParameterSpec, shape: Sequence[int], elements: int, config: OptimizerConfig
) -> float:
    """Return the optimizer state's bytes for so many elements of a parameter of this shape."""
    return elements * len(state_names(spec, config)) * config.state_element_bytes(shape)


class Optimizer:
    """Updates this rank's parameter shards, without ever making the host wait for the device."""

    def __init__(self, model: ShardedModel, run: RunConfig) -> None:
        config, device = run.optimizer, model.meshes.device
        for shard in model.trained:
            config.require_whole_blocks(shard.name, shard.shape, shard.placement.module_shape[-1])
        sizes = {
            shard.name: state_bytes(shard.spec, shard.shape, shard.weight.numel(), config)
            for shard in model.trained
        }
        offloaded = choose_offloaded(sizes, config.cpu_offload)
        self._streamer = (
            StateStreamer(device, max(map(sizes.__getitem__, offloaded))) if offloaded else None
        )
        self.offloaded_bytes = sum(sizes[name] for name in offloaded)
        # Allocate the state now, so that a model that does not fit fails before its first step.
        self.state = {
            shard.name: _zero_states(shard, config, on_host=shard.name in offloaded)
            for shard in model.trained
        }
        self.updates = torch.zeros((), device=device)  # counts steps that were not skipped

        decays = weight_decays(model.meta_model, config)
        groups: dict[tuple[RuleName, float, torch.device, bool], list[ShardState]] = {}
        for shard in model.trained:
            streamer = self._streamer if shard.name in offloaded else None
            member = ShardState(shard, self.state[shard.name], run.seed, streamer)
            key = rule_for(shard.spec, config), decays[shard.name], shard.weight.device
            groups.setdefault((*key, is_vision(shard.name)), []).append(member)
        self.rules: list[UpdateRule] = []
        self._vision_lr_ratio = config.vision_lr / config.lr if config.vision_lr else 1.0
        for (rule, decay, where, of_vision), group in groups.items():
            # Under FSDP's CPU offload, the kernel is the host's, and a few shards are not there.
            is_elsewhere = run.fsdp_plan.cpu_offload and where.type != "cpu"
            kernel = load_kernel("torch" if is_elsewhere else run.kernels.optimizer)
            if rule == "muon":
                meshes = model.vision.meshes if of_vision and model.vision else model.meshes
                self.rules.append(Muon(group, decay, config, kernel, meshes, model.dtype))
            elif rule == "adamw":
                self.rules.append(AdamW(group, decay, config, kernel))
            else:
                self.rules.append(Sgd(group, decay, config, kernel))

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor, skipped: Tensor) -> None:
        """Update the weights with `grad / divisor`. If `skipped` is true, change nothing.

        `divisor` undoes the loss scale and clips. Both tensors are scalars on the device.
        """
        self.updates += ~skipped
        for rule in self.rules:
            shard = rule.members[0].shard
            device = shard.weight.device  # the host, under FSDP's CPU offload
            scalars = (
                value.to(device, torch.float32) for value in (divisor, skipped, self.updates)
            )
            rule.step(lr * (self._vision_lr_ratio if is_vision(shard.name) else 1.0), *scalars)
        if self._streamer is not None:
            self._streamer.finish()


def _zero_states(
    shard: ParameterShard, config: OptimizerConfig, *, on_host: bool
) -> dict[str, Stored]:
    weight = shard.weight
    device, pinned = (
        torch.device("cpu") if on_host else weight.device,
        on_host and not weight.is_cpu,
    )
    return {
        name: zero_state(name, weight.shape, shard.shape, config, device, pinned=pinned)
        for name in state_names(shard.spec, config)
    }
