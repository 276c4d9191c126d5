"""Names the optimizer settings that would make a run fit, or spare it recompute.

The planner never turns one on: most of them change what is learnt, if only slightly.
"""

import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from meshmoe.trainer.config.plans import RecomputePlanConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.display import human, human_bytes
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.planner.report import describe_layouts, labelled
from meshmoe.trainer.planner.search.best_first import MOST_TRIED, Estimate, Search

_TRIED = MOST_TRIED // 5  # layouts, for each setting
_RETRIED = 60  # a long search's fastest layouts, which are estimated again with a smaller state
_LEAST_GAIN = 1.03  # in speed, for which a setting is worth naming
_BITS = {"fp32": 32, "bf16": 16, "int8": 8}


class Saving(NamedTuple):
    keys: dict[str, Any]  # of `optimizer`
    trade: str


_EXACT = (
    Saving({"reuse_fp32_param": True}, "keeps the master exact, for a few passes over the weights"),
    Saving({"cpu_offload": 1}, "is exact, and moves the optimizer state over PCIe in each step"),
)
_ROUNDED = (  # the mildest first
    Saving({"state_dtype": "bf16"}, "rounds the optimizer state to 16 bits"),
    Saving({"state_dtype": "int8"}, "rounds the optimizer state to 8 bits"),
    Saving(
        {"master_dtype": "bf16", "state_dtype": "bf16"},
        "rounds the weights, gradients and optimizer state to 16 bits",
    ),
    Saving(
        {"master_dtype": "bf16", "state_dtype": "int8"},
        "rounds the weights and gradients to 16 bits, and the optimizer state to 8",
    ),
)


def _best(search: Search, config: RunConfig) -> Estimate | None:
    """Return the fastest layout of this config that fits, if a short search finds one."""
    try:
        best = type(search)(config, search.machine, search.profile).ranked(_TRIED)[0]
    except UserError:
        return None
    return None if best.excess else best


def _candidates(search: Search, config: RunConfig) -> Iterable[Estimate]:
    """Return layouts that fit under this config. After a long search, only its best are tried."""
    if search.tried > _TRIED and search.profile.images is None:
        return Search(config, search.machine, search.profile).tried_again(search.fastest(_RETRIED))
    return filter(None, [_best(search, config)])


def _with(config: RunConfig, saving: Saving) -> RunConfig | None:
    """Return the config with this saving, or None if it has as much already, or cannot take it."""
    now, keys = config.optimizer, dict(saving.keys)
    if _BITS[keys.get("state_dtype", now.state_dtype)] > _BITS[now.state_dtype]:
        return None
    if "master_dtype" in keys and now.reuse_fp32_param:
        keys["reuse_fp32_param"] = False
    try:
        changed = replace(config, optimizer=replace(now, **keys))
    except ValueError:
        return None
    return None if changed == config else changed


def _that_help(
    search: Search, config: RunConfig, helps: Callable[[Estimate], bool]
) -> Iterator[list[str]]:
    """Describe each exact setting that helps, and the mildest of the others that does."""
    for saving in (*_EXACT, *_ROUNDED):
        changed = _with(config, saving)
        if changed is None or (best := _best(search, changed)) is None or not helps(best):
            continue
        new, old = vars(changed.optimizer), vars(config.optimizer)
        typed = " ".join(f"optimizer.{k}={str(v).lower()}" for k, v in new.items() if v != old[k])
        figures = f"{human_bytes(best.memory.peak)}, at {human(best.tokens_per_second)} tokens/s"
        if "cpu_offload" in saving.keys:
            state = search.workload.optimizer_bytes / search.machine.nodes
            figures += f", and {human_bytes(state)} or more of a node's host memory"
        text = f"{typed} {saving.trade}. Then {describe_layouts(best)} needs {figures}."
        yield [*labelled("", text), f"{'':9}Add {typed} {shlex.join(best.overrides())}"]
        if saving in _ROUNDED:
            return


def ways_to_fit(search: Search) -> list[str]:
    """Return lines that name the settings with which a layout fits on the same nodes."""
    lines = [line for way in _that_help(search, search.config, lambda _: True) for line in way]
    return ["It fits on these nodes with a smaller optimizer state:", *lines] if lines else []


def ways_to_spare_recompute(search: Search, best: Estimate) -> list[str]:
    """Return lines that name the settings that allow a faster layout, with less recompute."""
    if best.choice.recompute.kind != "full":
        return []
    parallel = search.config.parallel
    opened = replace(parallel, search=list(dict.fromkeys([*parallel.search, "recompute"])))
    config = replace(search.config, parallel=opened, recompute_plan=RecomputePlanConfig())
    # What a pinned recompute plan costs is not a setting's gain.
    unpinned = (search.config != config and _best(search, config)) or best
    baseline = min(best, unpinned, key=lambda one: one.time.total).time

    def is_faster(one: Estimate) -> bool:
        return one.time.total * _LEAST_GAIN < baseline.total

    def spares(one: Estimate) -> bool:
        return is_faster(one) and one.time.recompute < baseline.recompute / 2

    smallest = None if config.optimizer.rounds else _with(config, _ROUNDED[-1])
    if smallest and not any(map(is_faster, _candidates(search, smallest))):
        return []  # the others save less, and each search takes seconds
    lines = [line for way in _that_help(search, config, spares) for line in way]
    return (
        [*labelled("memory", "a smaller optimizer state would spare recompute:"), *lines]
        if lines
        else []
    )
