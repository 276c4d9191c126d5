"""Matches `tp_plan` against a model, and refuses a plan that would give wrong results."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from meshmoe.models.attention.gqa import Attention
from meshmoe.models.basic import RMSNorm
from meshmoe.models.layers.feed_forward import FeedForward
from meshmoe.trainer.config.cuts import require_heads, require_length
from meshmoe.trainer.config.layout import KEYS, require_divides
from meshmoe.trainer.config.patterns import select
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.tp_plan import COLUMNS, ROWS, TpPlanConfig
from meshmoe.trainer.errors import UserError, listed

_TAKES = {
    "colwise_parallel": f"the projections {listed(COLUMNS)}",
    "rowwise_parallel": f"the projections {listed(ROWS)}",
    "sequence_parallel": "the norms between layers",
}


@dataclass(frozen=True)
class TensorSelection:
    """Module names. With one tensor rank there are none."""

    colwise: tuple[str, ...] = ()
    rowwise: tuple[str, ...] = ()
    sequence: tuple[str, ...] = ()  # if there are any, the stream between layers is split

    def cuts(self, module: str) -> bool:
        """For an attention or a feed-forward module."""
        return any(f"{module}.{name}" in self.rowwise for name in ROWS)


def stream_norms(modules: Mapping[str, nn.Module]) -> list[str]:
    norms = (name for name, module in modules.items() if isinstance(module, RMSNorm))
    return [name for name in norms if not isinstance(_parent(modules, name), Attention)]


def _parent(modules: Mapping[str, nn.Module], name: str) -> nn.Module | None:
    return modules.get(name.rpartition(".")[0])


def _chosen(key: str, plan: TpPlanConfig, names: list[str], fitting: list[str]) -> tuple[str, ...]:
    chosen: set[str] = set()
    for pattern in getattr(plan, key):
        # The defaults suit any of our models, with or without dense layers and gates.
        usual = pattern in getattr(TpPlanConfig(), key)
        with contextlib.suppress(*[UserError] * usual):
            chosen.update(select(f"tp_plan.{key}", [pattern], fitting if usual else names))
    for name in (name for name in names if name in chosen and name not in fitting):
        raise UserError(
            f"tp_plan.{key} chooses '{name}', which would give wrong results. It takes only "
            f"{_TAKES[key]}.\nThe embedding and the head are always cut by vocabulary, and experts "
            f"by {KEYS['expert_tensor']}."
        )
    return tuple(name for name in fitting if name in chosen)


def select_tensor_modules(modules: Mapping[str, nn.Module], config: RunConfig) -> TensorSelection:
    plan, names, parallel = config.tp_plan, list(modules), config.parallel
    inner = [name for name in names if isinstance(_parent(modules, name), Attention | FeedForward)]
    columns, rows = ([n for n in inner if n.rpartition(".")[2] in ends] for ends in (COLUMNS, ROWS))
    colwise = _chosen("colwise_parallel", plan, names, columns)
    rowwise = _chosen("rowwise_parallel", plan, names, rows)
    sequence = _chosen("sequence_parallel", plan, names, stream_norms(modules))
    cut = {*colwise, *rowwise}
    holders = {name.rpartition(".")[0]: name for name in (*colwise, *rowwise)}
    for name in (*columns, *rows):
        if name not in cut and (other := holders.get(name.rpartition(".")[0])):
            key = "colwise_parallel" if name in columns else "rowwise_parallel"
            raise UserError(
                f"tp_plan cuts '{other}' and not '{name}', which would give wrong results. Add "
                f"that to tp_plan.{key}, or leave all of its module's projections whole."
            )
    selection = TensorSelection()
    if parallel.tensor_parallel_size > 1:
        selection = TensorSelection(colwise, rowwise, sequence * parallel.sequence_parallel)
    _require_sizes(modules, config, selection)
    return selection


def _require_sizes(
    modules: Mapping[str, nn.Module], config: RunConfig, selection: TensorSelection
) -> None:
    model, sizes, key = config.model, config.parallel.sizes, KEYS["tensor"]
    for name, module in modules.items():
        ranks = sizes.tensor if selection.cuts(name) else 1
        if isinstance(module, FeedForward):
            width = len(module.up_proj.weight)
            require_divides(key, ranks, f"the width of {name}, {width}", width)
        elif isinstance(module, Attention):
            require_heads(model, ranks, sizes.ulysses)
    # A tensor rank owns a share of the tokens wherever one must not be computed twice.
    dense = (name for name, module in modules.items() if isinstance(module, FeedForward))
    shares = bool(selection.sequence or model.moe_layers) or not all(map(selection.cuts, dense))
    sizes = sizes._replace(tensor=sizes.tensor if shares else 1)
    require_length(config.train.seq_length, sizes)
