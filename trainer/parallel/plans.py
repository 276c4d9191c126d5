"""Matches the plans' patterns against the meta model, so that mistakes show before ranks start."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from meshmoe.models.config import ModelConfig
from meshmoe.models.decoder import EMBEDDING, Decoder
from meshmoe.models.fp8 import fp8_candidates
from meshmoe.models.layers.module import style_of
from meshmoe.models.layers.parameters import parameter_specs
from meshmoe.trainer.config.layout import KEYS
from meshmoe.trainer.config.patterns import is_within, select, summarise
from meshmoe.trainer.config.plans import ALL_EXPERTS, RecomputePlanConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.parallel.context.plan import require_context_styles
from meshmoe.trainer.parallel.tensor.plan import TensorSelection, select_tensor_modules


@dataclass(frozen=True)
class Selection:
    """The module names that each plan has chosen, in the order in which the modules run."""

    units: list[str]  # FSDP units, without the experts
    layers: list[str]  # every layer, whatever the plans say
    tensor: TensorSelection
    ignored: list[str] = field(default_factory=list)  # outside FSDP
    hooks: list[str] = field(default_factory=list)  # each gathers the units inside it together
    parallel_experts: list[str] = field(default_factory=list)  # sharded over the expert axes
    efsdp_experts: list[str] = field(default_factory=list)  # those of them that FSDP shards too
    recomputed: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)  # modules, or single parameters
    fp8: list[str] = field(default_factory=list)  # linear layers and stacks of experts

    def within(self, stage: Decoder) -> "Selection":
        """Keep only the modules that this pipeline stage has."""
        held = {name for name, _ in (*stage.named_modules(), *stage.named_parameters())}
        lists = {key: names for key, names in vars(self).items() if key != "tensor"}
        kept: Any = {key: [name for name in names if name in held] for key, names in lists.items()}
        return replace(self, **kept)

    def by_key(self) -> dict[str, list[str]]:
        """Return the names under the config key whose patterns chose them."""
        return {
            "fsdp_plan.apply_modules": self.units,
            "fsdp_plan.ignored_modules": self.ignored,
            "fsdp_plan.hook_modules": self.hooks,
            "ep_plan.apply_modules": self.parallel_experts,
            "ep_plan.apply_efsdp_modules": self.efsdp_experts,
            "tp_plan.colwise_parallel": list(self.tensor.colwise),
            "tp_plan.rowwise_parallel": list(self.tensor.rowwise),
            "tp_plan.sequence_parallel": list(self.tensor.sequence),
            "recompute_plan.apply_modules": self.recomputed,
            "train.freeze": self.frozen,
            **({"model.fp8.apply_modules": self.fp8} if self.fp8 else {}),
        }


def select_modules(model: Decoder, config: RunConfig) -> Selection:
    """Resolve the decoder's plans for the unsharded `model`, or refuse one that it cannot take."""
    frozen, model = select_frozen(model, config.train.freeze), model.without_vision()
    modules = {name: module for name, module in model.named_modules() if name}
    # A container has no forward, so a hook or a wrapper on it would never run.
    called = [
        name for name, module in modules.items() if type(module).forward is not nn.Module.forward
    ]
    fsdp = config.fsdp_plan
    ignored = _outermost(select("fsdp_plan.ignored_modules", fsdp.ignored_modules, modules))
    units = select("fsdp_plan.apply_modules", fsdp.apply_modules, called)
    parallel_experts, efsdp_experts = _select_experts(model, config)
    units = [n for n in units if not is_within(n, ignored) and n not in parallel_experts]
    if config.model.tie_embeddings and EMBEDDING in units:
        raise UserError(
            f"fsdp_plan.apply_modules makes '{EMBEDDING}' a unit of its own, but with "
            f"model.tie_embeddings=true the head needs its weight too. Take '{EMBEDDING}' out."
        )
    hooks = _outermost(select("fsdp_plan.hook_modules", fsdp.hook_modules, called))
    for hook in hooks:
        if not any(is_within(name, [hook]) for name in units + parallel_experts):
            raise UserError(
                f"fsdp_plan.hook_modules: '{hook}' encloses no FSDP unit. "
                f"The units are: {', '.join(summarise(units + parallel_experts))}"
            )
    require_context_styles(modules, config)
    if config.model.moe.expert_bias and config.ep_plan.backend == "megablocks":
        raise UserError(
            "MegaBlocks' grouped GEMMs take no bias, which model.moe.expert_bias=true needs. "
            "Use ep_plan=alltoall."
        )
    return Selection(
        units=units,
        ignored=ignored,
        hooks=hooks,
        parallel_experts=parallel_experts,
        efsdp_experts=[name for name in efsdp_experts if not is_within(name, ignored)],
        recomputed=_select_recomputed(model, config.recompute_plan, called),
        frozen=frozen,
        fp8=select_fp8(model, config.model),
        layers=model.layer_names(),
        tensor=select_tensor_modules(model, config),
    )


def _select_experts(model: Decoder, config: RunConfig) -> tuple[list[str], list[str]]:
    """Return the expert-parallel modules, and those of them that FSDP shards too."""
    plan, specs = config.ep_plan, parameter_specs(model)
    owners = (name.rpartition(".")[0] for name, spec in specs.items() if "expert" in spec.axes)
    experts = list(dict.fromkeys(owners))

    def experts_in(key: str, patterns: list[str], among: list[str], what: str) -> list[str]:
        if not experts and patterns == [ALL_EXPERTS]:  # the default suits a dense model too
            return []
        chosen = select(key, patterns, enclosing(among), f"module that holds {what}")
        return [name for name in among if is_within(name, chosen)]

    parallel = experts_in("ep_plan.apply_modules", plan.apply_modules, experts, "experts")
    for axis in ("expert", "expert_tensor"):
        if not parallel and (size := getattr(config.parallel.sizes, axis)) > 1:
            raise UserError(
                f"ep_plan.apply_modules is empty, so {KEYS[axis]}={size} would shard nothing. "
                "Set that to 1."
            )
    patterns = plan.apply_efsdp_modules if parallel else []
    what = "experts that ep_plan.apply_modules chose"
    return parallel, experts_in("ep_plan.apply_efsdp_modules", patterns, parallel, what)


def select_fp8(model: nn.Module, config: ModelConfig) -> list[str]:
    """Resolve `model.fp8.apply_modules` to the linear layers and stacks of experts in FP8."""
    if config.fc_type != "fp8":
        return []
    candidates, what = fp8_candidates(model), "module that holds a linear layer or experts"
    chosen = select(
        "model.fp8.apply_modules", config.fp8.apply_modules, enclosing(candidates), what
    )
    return [name for name in candidates if is_within(name, chosen)]


def select_frozen(model: nn.Module, patterns: list[str]) -> list[str]:
    """Resolve `train.freeze` to the outermost names in which nothing is trained."""
    if not patterns:
        return []
    weights = [name for name, _ in model.named_parameters()]
    names = enclosing(weights)

    def matching(patterns: list[str]) -> set[str]:
        return set(select("train.freeze", patterns, names, "module or parameter"))

    chosen = matching([pattern for pattern in patterns if not pattern.startswith("!")])
    exempt = matching([pattern[1:] for pattern in patterns if pattern.startswith("!")])
    trained = [
        name
        for name in weights
        if chosen.isdisjoint(_ancestors(name)) or not exempt.isdisjoint(_ancestors(name))
    ]
    if len(trained) in (0, len(weights)):
        raise UserError(
            f"train.freeze fixes {'no' if trained else 'every'} weight. To train only some, "
            "freeze all and exempt those: 'train.freeze=[*,!*.experts]'."
        )
    partly_trained = {outer for name in trained for outer in _ancestors(name)}
    return _outermost([name for name in names if name not in partly_trained])


def _select_recomputed(model: Decoder, plan: RecomputePlanConfig, called: list[str]) -> list[str]:
    key, layers = "recompute_plan.apply_modules", model.layer_names()
    chosen = _outermost(select(key, plan.apply_modules, called))
    count = f"recompute_plan.num_layers={plan.num_layers}"
    if plan.num_layers > model.config.num_layers:
        raise UserError(
            f"{count} is more than model.num_layers={model.config.num_layers}. Lower it."
        )
    if plan.method == "block":
        chosen = [name for name in chosen if not is_within(name, layers[plan.num_layers :])]
        if not any(is_within(name, layers) for name in chosen):
            raise UserError(f"{key} chooses nothing in the block of the first {count}.")
    for name in chosen:
        if plan.group_size > 1 and name not in layers:
            raise UserError(
                f"{count} groups entire layers, but {key} chose '{name}'. Choose layers, or add "
                "recompute_plan.method=block."
            )
        inside = model.get_submodule(name).modules()
        if plan.kind == "selective" and not any(style_of(m).has_cheap_op for m in inside):
            raise UserError(
                f"recompute_plan=selective finds no norm or activation to recompute in '{name}' "
                f"(routed experts always recompute theirs). Take it out of {key}."
            )
    return chosen


def enclosing(names: list[str]) -> list[str]:
    """Return the names and the modules that hold them, each module before what it holds."""
    return list(dict.fromkeys(outer for name in names for outer in _ancestors(name)))


def _ancestors(name: str) -> list[str]:
    """Return `a`, `a.b` and `a.b.c` for `a.b.c`."""
    return list(itertools.accumulate(name.split("."), "{}.{}".format))


def _outermost(names: list[str]) -> list[str]:
    kept: list[str] = []
    for name in names:  # a module comes just before its submodules
        if not is_within(name, kept[-1:]):
            kept.append(name)
    return kept
