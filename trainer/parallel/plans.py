"""Matches the plans' patterns against a model. Needs no ranks, so mistakes show early."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from meshmoe.models.basic import Pointwise
from meshmoe.models.decoder import Decoder
from meshmoe.models.moe.experts import Experts
from meshmoe.trainer.config.ep_plan import EVERY_EXPERT
from meshmoe.trainer.config.layout import KEYS
from meshmoe.trainer.config.patterns import is_within, select, summarise
from meshmoe.trainer.config.recompute_plan import RecomputePlanConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.parallel.tensor.plan import TensorSelection, select_tensor_modules

_CONTAINERS = nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.ParameterList


@dataclass(frozen=True)
class Selection:
    """Module names, in the order in which the modules run."""

    units: list[str]
    ignored: list[str]
    hooks: list[str]
    spread_experts: list[str]
    sharded_experts: list[str]
    recomputed: list[str]
    frozen: list[str]  # modules, or single parameters
    tensor: TensorSelection

    def within(self, part: Decoder) -> "Selection":
        """The modules that a part of the model has."""
        held = {name for name, _ in (*part.named_modules(), *part.named_parameters())}
        lists = {key: names for key, names in vars(self).items() if key != "tensor"}
        kept: Any = {key: [name for name in names if name in held] for key, names in lists.items()}
        return replace(self, **kept)

    def by_key(self) -> dict[str, list[str]]:
        return {
            "fsdp_plan.apply_modules": self.units,
            "fsdp_plan.ignored_modules": self.ignored,
            "fsdp_plan.hook_modules": self.hooks,
            "ep_plan.apply_modules": self.spread_experts,
            "ep_plan.apply_efsdp_modules": self.sharded_experts,
            "tp_plan.colwise_parallel": list(self.tensor.colwise),
            "tp_plan.rowwise_parallel": list(self.tensor.rowwise),
            "tp_plan.sequence_parallel": list(self.tensor.sequence),
            "recompute_plan.apply_modules": self.recomputed,
            "train.freeze": self.frozen,
        }


def select_modules(model: Decoder, config: RunConfig) -> Selection:
    modules = {name: module for name, module in model.named_modules() if name}
    # A container never runs, so nothing that hangs on a forward would happen for it.
    running = [name for name, module in modules.items() if not isinstance(module, _CONTAINERS)]
    experts = [name for name, module in modules.items() if isinstance(module, Experts)]

    def experts_in(key: str, patterns: list[str], among: list[str], what: str) -> list[str]:
        if not experts and patterns == [EVERY_EXPERT]:  # the default suits a dense model too
            return []
        holders = [name for name in modules if any(is_within(one, [name]) for one in among)]
        chosen = select(key, patterns, holders, f"module that holds {what}")
        return [name for name in among if is_within(name, chosen)]

    fsdp, ep = config.fsdp_plan, config.ep_plan
    ignored = _outermost(select("fsdp_plan.ignored_modules", fsdp.ignored_modules, modules))
    units = select("fsdp_plan.apply_modules", fsdp.apply_modules, running)
    spread = experts_in("ep_plan.apply_modules", ep.apply_modules, experts, "experts")
    for axis in ("expert", "expert_tensor"):
        if not spread and (size := getattr(config.parallel.sizes, axis)) > 1:
            raise UserError(
                f"ep_plan.apply_modules is empty, so {KEYS[axis]}={size} would spread nothing. "
                "Set that to 1."
            )
    what = "experts that ep_plan.apply_modules chose"
    patterns = ep.apply_efsdp_modules if spread else []
    sharded = experts_in("ep_plan.apply_efsdp_modules", patterns, spread, what)
    units = [name for name in units if not is_within(name, ignored) and name not in spread]
    if config.model.tie_embeddings and "embed" in units:
        raise UserError(
            "fsdp_plan.apply_modules makes 'embed' a unit of its own, but with "
            "model.tie_embeddings=true the head needs its weight too. Take 'embed' out."
        )

    hooks = _outermost(select("fsdp_plan.hook_modules", fsdp.hook_modules, running))
    for hook in hooks:
        if not any(is_within(name, [hook]) for name in units + spread):
            raise UserError(
                f"fsdp_plan.hook_modules: '{hook}' encloses no FSDP unit. "
                f"The units are: {', '.join(summarise(units + spread))}"
            )
    return Selection(
        units=units,
        ignored=ignored,
        hooks=hooks,
        spread_experts=spread,
        sharded_experts=[name for name in sharded if not is_within(name, ignored)],
        recomputed=_select_recomputed(model, config.recompute_plan, running),
        frozen=select_frozen(model, config.train.freeze),
        tensor=select_tensor_modules(modules, config),
    )


def select_frozen(model: nn.Module, patterns: list[str]) -> list[str]:
    """The outermost names in which nothing is trained."""
    if not patterns:
        return []
    weights = [name for name, _ in model.named_parameters()]
    names = list(dict.fromkeys(outer for name in weights for outer in _lineage(name)))
    chosen, exempt = (
        set(select("train.freeze", own, names, "module or parameter"))
        for own in (
            [p for p in patterns if p[:1] != "!"],
            [p[1:] for p in patterns if p[:1] == "!"],
        )
    )
    trained = [n for n in weights if exempt & {*_lineage(n)} or not chosen & {*_lineage(n)}]
    if len(trained) in (0, len(weights)):
        raise UserError(
            f"train.freeze fixes {'no' if trained else 'every'} weight. To train only some, "
            "freeze all and exempt those: 'train.freeze=[*,!*.experts]'."
        )
    moving = {outer for name in trained for outer in _lineage(name)}
    return _outermost([name for name in names if name not in moving])


def _lineage(name: str) -> list[str]:
    return list(itertools.accumulate(name.split("."), "{}.{}".format))


def _select_recomputed(model: Decoder, plan: RecomputePlanConfig, running: list[str]) -> list[str]:
    key, layers = "recompute_plan.apply_modules", [f"layers.{n}" for n in model.layers]
    chosen = _outermost(select(key, plan.apply_modules, running))
    count = f"recompute_plan.num_layers={plan.num_layers}"
    if plan.num_layers > len(layers):
        raise UserError(f"{count} is more than model.num_layers={len(layers)}. Lower it.")
    if plan.method == "block":
        chosen = [name for name in chosen if not is_within(name, layers[plan.num_layers :])]
        if not any(is_within(name, layers) for name in chosen):
            raise UserError(f"{key} chooses nothing in the block of the first {count}.")
    for name in chosen:
        if plan.group_size > 1 and name not in layers:
            raise UserError(
                f"{count} groups whole layers, but {key} chose '{name}'. Choose layers, or add "
                "recompute_plan.method=block."
            )
        inside = model.get_submodule(name).modules()
        if plan.kind == "selective" and not any(isinstance(m, Pointwise) for m in inside):
            raise UserError(
                f"recompute_plan=selective finds no norm or activation to recompute in '{name}' "
                f"(routed experts always recompute theirs). Take it out of {key}."
            )
    return chosen


def _outermost(names: list[str]) -> list[str]:
    kept: list[str] = []
    for name in names:  # a module comes just before all that it holds
        if not is_within(name, kept[-1:]):
            kept.append(name)
    return kept
