"""Explains why no layout fits, and says what to change: pins, nodes or the optimizer's state."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from meshmoe.trainer.config.layout import KEYS
from meshmoe.trainer.config.parallel import ParallelConfig, Searched
from meshmoe.trainer.config.plans import RecomputePlanConfig
from meshmoe.trainer.config.schema import by_key, to_plain
from meshmoe.trainer.config.vision_plan import VisionPlanConfig
from meshmoe.trainer.display import human_bytes
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.planner.cost.memory.buffers import Bytes
from meshmoe.trainer.planner.cost.setting import Setting
from meshmoe.trainer.planner.report import (
    PART_NAMES,
    describe_layouts,
    describe_machine,
    memory_lines,
)
from meshmoe.trainer.planner.search.best_first import MOST_TRIED, Estimate, Search
from meshmoe.trainer.planner.search.choice import PINS, Recompute
from meshmoe.trainer.planner.search.savings import ways_to_fit
from meshmoe.trainer.planner.search.vision_space import CHOSEN

# The keys that pin a setting unless they have this value.
_OPEN_AT = {
    **dict.fromkeys((KEYS["fsdp"], KEYS["expert_fsdp"], "parallel.keep_weights_gathered"), "auto"),
    "train.micro_batch_size": None,
    **{f"vision_plan.{key}": getattr(VisionPlanConfig(), key) for key in CHOSEN},
}


def nothing_fits(search: Search, smallest: Estimate, *, submitted: bool) -> str:
    """Return the message for a search in which no layout fits."""
    parts = smallest.memory.parts
    largest = max(Bytes._fields, key=lambda name: getattr(parts, name))
    lines = [
        f"Nothing fits on {describe_machine(search.machine)}.",
        f"The smallest layout ({describe_layouts(smallest)}) needs "
        f"{human_bytes(smallest.memory.peak)} a rank, "
        f"most of all for {PART_NAMES.get(largest, largest)}:",
    ]
    lines += *memory_lines(smallest), *_remedies(search, smallest, submitted)
    return "\n".join([*lines, *ways_to_fit(search)])


def _remedies(search: Search, smallest: Estimate, submitted: bool) -> Iterator[str]:
    config = search.config
    unpinned = _without_pins(search)
    yield from unpinned
    if not Recompute.describes(config.recompute_plan):
        yield (
            "That leaves out what recompute_plan saves, so it may fit as it is. `meshmoe plan` "
            "with +rehearse=true traces the real step."
        )
    elif fewest := search.fewest_nodes():
        nodes, exact = fewest
        enough = (
            f"The fewest nodes that would do are {nodes}" if exact else f"{nodes} nodes would do"
        )
        overrides = " ".join(_overrides_for(nodes, smallest.setting, submitted))
        yield f"{'Or keep the pins. ' if unpinned else ''}{enough}. Add {overrides}"
    elif not unpinned:
        yield "More nodes would not help. Lower train.seq_length, or free some pins as well."


def _without_pins(search: Search) -> list[str]:
    """Name the pins that are in the way, if a layout without them fits on the same nodes."""
    config, plain = search.config, ParallelConfig()
    sizes = {key.partition(".")[2] for key in KEYS.values()} | {"keep_weights_gathered"}
    opened = [name for name in get_args(Searched) if name != "dispatcher"]
    freed = replace(
        config,
        parallel=replace(config.parallel, search=opened, **{n: getattr(plain, n) for n in sizes}),
        train=replace(config.train, micro_batch_size=None),
        recompute_plan=RecomputePlanConfig(),
        ep_plan=replace(config.ep_plan, overlap_microbatches=False, redundant_experts="auto"),
    )
    if search.profile.images is not None:
        defaults = {key: _OPEN_AT[f"vision_plan.{key}"] for key in CHOSEN}
        freed = replace(freed, vision_plan=replace(config.vision_plan, **defaults))
    try:
        others = type(search)(freed, search.machine, search.profile)
        fit = [one for one in others.ranked(MOST_TRIED // 5) if not one.excess]
    except UserError:
        return []
    given = to_plain(config)
    harmless = [*config.parallel.search, "dispatcher"]
    harmless += [] if config.ep_plan.overlap_microbatches else ["overlap"]
    harmless += [] if config.ep_plan.spare_slots else ["redundant_experts"]
    pins = [key for name, key in PINS.items() if name not in harmless]
    pins += (key for key, value in by_key(given, _OPEN_AT).items() if value != _OPEN_AT[key])

    def changed(one: Estimate) -> list[str]:
        theirs = by_key(to_plain(one.applied(freed)), pins)
        return [key for key, value in by_key(given, pins).items() if theirs[key] != value]

    best = min(fit, key=lambda one: len(changed(one)), default=None)
    if best is None or not changed(best):
        return []
    overrides = best.overrides()
    if config.parallel.data_parallel_size != "auto":
        overrides.append(f"{KEYS['data']}=auto")
    return [
        f"The cause is what the command, a preset or a recipe pins: {listed(changed(best))}. On "
        f"these same nodes, {describe_layouts(best)} needs {human_bytes(best.memory.peak)}.",
        f"Add {shlex.join(overrides)}",
    ]


def _overrides_for(nodes: int, setting: Setting, submitted: bool) -> list[str]:
    """Return all that must change in the same command for it to run on so many nodes."""
    config, per_node = setting.workload.config, setting.workload.machine.per_node
    cluster, parallel = config.cluster, config.parallel
    overrides = []
    if submitted:
        overrides.append(f"hydra.launcher.nodes={nodes}")
    if not submitted or cluster.nodes != "auto":
        overrides.append(f"cluster.nodes={nodes}")
    if not submitted and cluster.devices_per_node != per_node:
        overrides.append(f"cluster.devices_per_node={per_node}")
    if parallel.world_size != "auto":
        overrides.append(f"parallel.world_size={nodes * per_node}")
    if parallel.data_parallel_size != "auto":
        overrides.append("parallel.data_parallel_size=auto")
    return overrides
