"""Enumerates the values of `vision_plan` that the pins allow."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from meshmoe.models.config import ModelConfig, divisors
from meshmoe.trainer.config.layout import Layout, fewest_ranks
from meshmoe.trainer.config.parallel import Searched
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.vision_plan import VisionPlanConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.planner.cost.machine import Machine
from meshmoe.trainer.planner.search.space import Space

# The keys that the planner chooses, each with the name in `parallel.search` that opens it.
CHOSEN: dict[str, Searched | None] = {
    "kind": "vision_kind",
    "world_size": "vision",
    "fully_shard_parallel_size": "vision",
    "tensor_parallel_size": "vision_tensor",
    "ulysses_parallel_size": "vision_ulysses",
    "micro_batch_size": "vision",
    "max_saved_patches": None,  # always, unless it is set
}
_MICRO_BATCH_SIZES = None, 16, 4, 1
_DEFAULT = VisionPlanConfig()


def is_open(config: RunConfig, key: str) -> bool:
    """Return whether the planner may choose this key of `vision_plan`."""
    is_default = getattr(config.vision_plan, key) == getattr(_DEFAULT, key)
    return is_default and CHOSEN[key] in (None, *config.parallel.search)


def overrides(plan: VisionPlanConfig) -> list[str]:
    """Return the arguments that set a plan's layout."""
    values = {key: getattr(plan, key) for key in CHOSEN if key != "kind"}
    typed = (f"vision_plan.{key}={'null' if one is None else one}" for key, one in values.items())
    return [f"vision_plan={plan.kind}", *typed]


def own_rank_counts(config: RunConfig, machine: Machine, *, has_images: bool) -> list[int]:
    """List how many ranks the encoder may have to itself. 0 stands for hetero_parallel."""
    plan = config.vision_plan
    if plan.own_ranks and not has_images:
        raise UserError("vision_plan=dist_train would leave ranks idle: the data has no images.")
    if not (plan.own_ranks or (has_images and is_open(config, "kind"))):
        return [0]
    least = fewest_ranks(plan.sizes)
    counts = [plan.own_ranks or least]
    if is_open(config, "world_size"):
        counts = list(range(least, machine.world_size, least)) or counts
    return counts if plan.own_ranks else [0, *counts]


def with_own_ranks(config: RunConfig, ranks: int) -> RunConfig:
    if not ranks:
        return config
    plan = replace(config.vision_plan, kind="dist_train", world_size=ranks)
    return replace(config, vision_plan=plan)


def simplest(config: RunConfig, machine: Machine) -> RunConfig:
    """Return the simplest layouts for the ranks that the config gives each part, or refuse."""
    plan, ranks = config.vision_plan, machine.world_size
    if plan.own_ranks >= ranks:
        plan.decoder_layout(ranks, machine.per_node, config.parallel.sizes)  # raises
    space = Space.of(config, machine)
    try:
        choice = space.any_layout()
    except UserError as error:
        if not plan.own_ranks:
            raise
        taken = f"vision_plan=dist_train takes {plan.own_ranks} of the {ranks} ranks"
        raise UserError(f"{taken}, and the rest are the decoder's world.\n{error}") from None
    plan.encoder_layout(space.layout(choice.sizes))
    return choice.applied(config, ranks)


def any_layout(config: RunConfig, machine: Machine, *, has_images: bool) -> RunConfig:
    """Return the config with its simplest valid layouts, or raise the reason why it has none."""
    refusals = []
    for ranks in own_rank_counts(config, machine, has_images=has_images):
        try:
            return simplest(with_own_ranks(config, ranks), machine)
        except UserError as error:
            refusals.append(error)
    raise refusals[0]


def encoder_plans(
    config: RunConfig, decoder: Layout, teacher: ModelConfig | None
) -> Iterator[tuple[VisionPlanConfig, Layout]]:
    """Yield the encoder's layouts on the ranks that the config gives it, the simplest first."""
    plan = config.vision_plan
    node = math.gcd(decoder.ranks_per_node or 1, plan.own_ranks or decoder.world_size)
    options = {
        "tensor_parallel_size": divisors(node),
        "ulysses_parallel_size": divisors(node),
        "fully_shard_parallel_size": ["auto", "node", 1],
        "micro_batch_size": _MICRO_BATCH_SIZES,
    }
    options = {key: values for key, values in options.items() if is_open(config, key)}
    pinned_ranks, seen = plan.tensor_parallel_size * plan.ulysses_parallel_size, set()
    for values in itertools.product(*options.values()):  # type: ignore[call-overload]
        one = replace(plan, **dict(zip(options, values, strict=True)))
        with contextlib.suppress(UserError):
            one.require_model(config.model.vision)
            if teacher is not None and teacher.vision:
                one.require_model(teacher.vision)
            layout = one.encoder_layout(decoder)
            # Its traffic overlaps no computation, so a micro-batch stays inside a node.
            is_local = layout.size("sequence") <= max(node, pinned_ranks)
            if is_local and (key := (layout, one.micro_batch_size)) not in seen:
                seen.add(key)
                if is_open(config, "fully_shard_parallel_size"):
                    one = replace(one, fully_shard_parallel_size=layout.fsdp)
                yield one, layout
