"""Matches `tp_plan` against a model, and refuses a plan that would give wrong results.

A projection is column-parallel if its weight's output axis is heads or width, and row-parallel if
its input axis is. A token mixer or an MLP is sharded when the plan chooses all of its projections.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from meshmoe.models.layers.linear import TENSOR_PARALLEL_AXES
from meshmoe.models.layers.module import ParameterSpec, style_of
from meshmoe.models.layers.parameters import parameter_specs
from meshmoe.trainer.config.layout import (
    KEYS,
    require_divides,
    require_heads,
    require_length,
    require_recurrent_heads,
)
from meshmoe.trainer.config.patterns import select
from meshmoe.trainer.config.plans import COLUMN_PARALLEL, ROW_PARALLEL, TpPlanConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError, listed

_ACCEPTED = {
    "colwise_parallel": f"the projections {listed(COLUMN_PARALLEL)}",
    "rowwise_parallel": f"the projections {listed(ROW_PARALLEL)}",
    "sequence_parallel": "the norms between layers",
}


@dataclass(frozen=True)
class TensorSelection:
    """The module names that `tp_plan` has chosen. With one tensor rank there are none."""

    colwise: tuple[str, ...] = ()
    rowwise: tuple[str, ...] = ()
    sequence: tuple[str, ...] = ()  # norms. If there are any, sequence parallelism is on.
    sharded: frozenset[str] = frozenset()  # the mixers and MLPs whose projections those are

    def is_sharded(self, name: str) -> bool:
        """Return whether this is a sharded mixer or MLP, or a child of one."""
        return name in self.sharded or parent_of(name) in self.sharded


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def runs_on_token_shard(name: str, module: nn.Module, selection: TensorSelection) -> bool:
    """Return whether tensor ranks divide this module's tokens even without sequence parallelism."""
    style = style_of(module).tensor
    return style == "moe" or (style == "mlp" and name not in selection.sharded)


def residual_norms(modules: Mapping[str, nn.Module]) -> list[str]:
    """List the norms of the hidden states between sublayers, as opposed to those inside one."""
    styles = {name: style_of(module).tensor for name, module in modules.items()}
    norms = [name for name, style in styles.items() if style == "norm"]
    return [name for name in norms if styles[parent_of(name)] not in ("mixer", "moe")]


def select_tensor_modules(model: nn.Module, config: RunConfig) -> TensorSelection:
    """Resolve `tp_plan`, and check that the tensor and context sizes divide what they shard."""
    plan, parallel = config.tp_plan, config.parallel
    modules, specs = dict(model.named_modules()), parameter_specs(model)
    names = [name for name in modules if name]
    columns, rows = (_projections(modules, specs, dim) for dim in (0, 1))
    colwise = _choose("colwise_parallel", plan, names, columns)
    rowwise = _choose("rowwise_parallel", plan, names, rows)
    sequence = _choose("sequence_parallel", plan, names, residual_norms(modules))
    chosen = {*colwise, *rowwise}
    sharded = {parent_of(name): name for name in (*colwise, *rowwise)}
    for name in (*columns, *rows):
        if name not in chosen and (sibling := sharded.get(parent_of(name))):
            key = "colwise_parallel" if name in columns else "rowwise_parallel"
            raise UserError(
                f"tp_plan shards '{sibling}' and not '{name}', which would give wrong results. Add "
                f"that to tp_plan.{key}, or leave all of its module's projections unsharded."
            )
    selection = TensorSelection()
    if parallel.tensor_parallel_size > 1:
        _require_projection_pairs(sharded, colwise, rowwise)
        if not parallel.sequence_parallel:
            sequence = ()
        selection = TensorSelection(colwise, rowwise, sequence, frozenset(sharded))
    _require_sizes(model, specs, config, selection)
    return selection


def _projections(
    modules: Mapping[str, nn.Module], specs: Mapping[str, ParameterSpec], dim: int
) -> list[str]:
    """List the children of mixers and MLPs whose matrix can be sharded along `dim`."""
    found = [
        parent_of(parameter)
        for parameter, spec in specs.items()
        if len(spec.axes) == 2 and spec.axes[dim] in TENSOR_PARALLEL_AXES
    ]
    return [
        n
        for n in dict.fromkeys(found)
        if style_of(modules[parent_of(n)]).tensor in ("mixer", "mlp")
    ]


def _choose(key: str, plan: TpPlanConfig, names: list[str], accepted: list[str]) -> tuple[str, ...]:
    chosen: set[str] = set()
    for pattern in getattr(plan, key):
        # A default pattern may match nothing: not every model has a dense layer, or a gate.
        is_default = pattern in getattr(TpPlanConfig(), key)
        try:
            chosen.update(select(f"tp_plan.{key}", [pattern], accepted if is_default else names))
        except UserError:
            if not is_default:
                raise
    for name in names:
        if name in chosen and name not in accepted:
            raise UserError(
                f"tp_plan.{key} chooses '{name}', which would give wrong results. It takes only "
                f"{_ACCEPTED[key]}.\nThe embedding and the head are always sharded by vocabulary, "
                f"and experts by {KEYS['expert_tensor']}."
            )
    return tuple(name for name in accepted if name in chosen)


def _require_projection_pairs(
    sharded: Mapping[str, str], colwise: tuple[str, ...], rowwise: tuple[str, ...]
) -> None:
    """Refuse a module in which a user's layer, which declares no axes, has replaced one side."""
    complete = {parent_of(name) for name in colwise} & {parent_of(name) for name in rowwise}
    for module, projection in sharded.items():
        if module not in complete:
            raise UserError(
                f"tp_plan shards '{projection}', but '{module}' lacks either a column-parallel or "
                "a row-parallel projection of meshmoe's. Leave its projections out of tp_plan."
            )


def _require_sizes(
    model: nn.Module,
    specs: Mapping[str, ParameterSpec],
    config: RunConfig,
    selection: TensorSelection,
) -> None:
    sizes = config.parallel.sizes
    for name, spec in specs.items():
        if "width" in spec.axes and selection.is_sharded(parent_of(name)):
            width = model.get_parameter(name).shape[spec.local_axes.index("width")]
            what = f"the width of {parent_of(parent_of(name))}, {width}"
            require_divides(KEYS["tensor"], sizes.tensor, what, width)
    shards_tokens = bool(selection.sequence)
    for name, module in model.named_modules():
        ranks = sizes.tensor if name in selection.sharded else 1
        if style_of(module).context == "attention":
            require_heads(config.model, ranks, sizes.ulysses)
        elif style_of(module).context == "heads":
            require_recurrent_heads(config.model, ranks, sizes.ulysses)
        shards_tokens |= runs_on_token_shard(name, module, selection)
    require_length(config.train.seq_length, sizes if shards_tokens else sizes._replace(tensor=1))
