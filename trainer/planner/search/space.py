"""The layouts that would start, given the pins. The trainer's own checks are the judge."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

from meshmoe.models.config import divisors
from meshmoe.trainer.config.layout import (
    KEYS,
    Layout,
    Sizes,
    require_divides,
    require_heads,
    require_length,
    resolve_layout,
    resolve_micro_batch,
)
from meshmoe.trainer.config.parallel import ParallelConfig, Searched
from meshmoe.trainer.config.plans import FsdpPlanConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.stages import ScheduleName, Stages, distribute_layers, plan_stages
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.planner.search.choice import Choice, Recompute

_SHAPE: tuple[Searched, ...] = "pipeline", "tensor", "ulysses", "ring"
_VIRTUAL = 1, 2, 3, 4, 6, 8
_divisors = functools.cache(divisors)


def asks_for_a_pipeline(parallel: ParallelConfig) -> bool:
    """Whoever names a schedule, or stages, does."""
    several = (parallel.virtual_pipeline_size or 1) > 1 or parallel.layers_per_virtual_stage
    return bool(parallel.pipeline_schedule != "auto" or several or parallel.layers_per_stage)


class Space:
    """Each method for a field of `Choice` takes the fields before it, and gives its options."""

    def __init__(self, config: RunConfig, world_size: int, per_node: int) -> None:
        self.config, self.world_size, self.per_node = config, world_size, per_node
        self._search, self._given = set(config.parallel.search), config.parallel.sizes
        self.refusal: UserError | None = None  # what ended the first branch, which is the plainest
        self._known: dict[tuple[Any, ...], Sequence[Any]] = {}
        self._fields: list[Callable[..., Sequence[Any]]] = [
            *[self._axis] * len(_SHAPE),
            self._stages,
            self._micro_batch,
            self._expert,
            self._expert_tensor,
            self._dispatcher,
            self._fsdp,
            self._expert_fsdp,
            self._keep_gathered,
            self._recompute,
        ]
        self.layout = functools.cache(self._layout)
        self._stages_on = functools.cache(self._plan_stages)

    def options(self, chosen: tuple[Any, ...]) -> Sequence[Any]:
        if chosen not in self._known:
            self._known[chosen] = self._fields[len(chosen)](*chosen)
        return self._known[chosen]

    def completions(
        self, chosen: tuple[Any, ...] = (), like: Choice | None = None
    ) -> Iterator[Choice]:
        """All that start with `chosen`. Those nearest to `like` come first."""
        if len(chosen) == len(Choice._fields):
            yield Choice(*chosen)
            return
        options = self.options(chosen)
        if like is not None and len(options) > 1:
            options = sorted(options, key=functools.partial(_distance, like[len(chosen)]))
        for option in options:
            yield from self.completions((*chosen, option), like)

    def layouts(self) -> Iterator[Choice]:
        """Each with the least recompute."""
        return (one for one in self.completions() if one.recompute == self.options(one[:-1])[0])

    def nearest(self, like: Choice, chosen: tuple[Any, ...] = ()) -> Choice | None:
        return next(self.completions(chosen, like), None)

    def nearest_batches(self) -> list[int]:
        """The global batches, below and above the one given, that some layout divides."""
        train, found = self.config.train, set[int]()
        shapes: list[tuple[Any, ...]] = [()]
        for _ in range(len(_SHAPE) + 1):
            shapes = [(*chosen, option) for chosen in shapes for option in self.options(chosen)]
        for stages, sharers in {(chosen[4], math.prod(chosen[:4])) for chosen in shapes}:
            step = self.world_size // sharers * (train.micro_batch_size or 1)
            near, most = train.global_batch_size // step, stages.min_micro_batches + stages.ranks
            counts = range(max(1, near - most), near + most + 1)
            found |= {count * step for count in counts if stages.takes(count)}
        if train.global_batch_size in found:
            return []
        below = sorted(size for size in found if size < train.global_batch_size)
        return below[-1:] + sorted(found - set(below))[:1]

    def _passing(self, options: Iterable[Any], check: Callable[[Any], object]) -> list[Any]:
        passed, first = [], None
        for option in options:
            try:
                check(option)
            except UserError as error:
                first = first or error
            else:
                passed.append(option)
        if not passed:
            self.refusal = self.refusal or first
        return passed

    def _layout(self, sizes: Sizes) -> Layout:
        layout = resolve_layout(self.world_size, self.per_node, sizes)
        kv_replicas = layout.tensor // math.gcd(layout.tensor, self.config.model.key_value_heads)
        return replace(layout, kv_replicas=kv_replicas)

    def _sizes(self, *shape: int, **more: Any) -> Sizes:
        """What is not chosen yet is as pinned, or else 1."""
        return self._given._replace(**dict(zip(_SHAPE, shape, strict=False)), **more)

    def _open(self, name: Searched, sizes: Iterable[int]) -> Iterable[int]:
        given = getattr(self._given, name)
        return sizes if name in self._search and given == 1 else [given]

    def _axis(self, *before: int) -> list[int]:
        name = _SHAPE[len(before)]
        sizes = _divisors(self.world_size // math.prod(before))
        if name == "tensor":  # its traffic waits for no computation, so it stays on a node
            sizes = [size for size in sizes if self.per_node % size == 0]
        return self._passing(self._open(name, sizes), lambda size: self._check(*before, size))

    def _check(self, *shape: int) -> None:
        model, sizes = self.config.model, self._sizes(*shape)
        layout = self.layout(sizes if len(shape) == len(_SHAPE) else sizes._replace(data=None))
        require_heads(model, sizes.tensor, sizes.ulysses)
        require_length(self.config.train.seq_length, sizes)
        dense = model.dense_width * (len(model.moe_layers) < model.num_layers)
        for width in (dense, model.shared_width * bool(model.moe_layers)):
            require_divides(KEYS["tensor"], sizes.tensor, f"a layer's width, {width}", width)
        if isinstance(pooled := model.moe.lbl_process_group, int):
            what = f"a pipeline stage's ranks, {layout.stage}"
            require_divides("model.moe.lbl_process_group", pooled, what, layout.stage)

    def _stages(self, pipeline: int, *_: int) -> list[Stages]:
        return self._stages_on(pipeline)

    def _plan_stages(self, ranks: int) -> list[Stages]:
        parallel, layers = self.config.parallel, self.config.model.num_layers
        wish, virtual = parallel.pipeline_schedule, parallel.virtual_pipeline_size
        each, counts = parallel.layers_per_virtual_stage, parallel.layers_per_stage
        if ranks == 1 and asks_for_a_pipeline(parallel):
            return []
        if ranks == 1 or "schedule" not in self._search:
            return list(map(parallel.stages, self._passing([layers], parallel.stages)))

        def plan(option: tuple[Any, int | None, bool]) -> Stages:
            """The head may be worth several layers, so the last stage is also offered fewer."""
            (schedule, own, light), dealt = option, counts
            if own and not (each or counts) and ranks * own <= layers + 2:
                dealt = distribute_layers(layers, stages := ranks * own)
                if light and dealt[-1] and max(dealt[:-1]) > min(dealt[:-1]):
                    dealt[max(n for n in range(stages - 1) if dealt[n] < max(dealt))] += 1
                    dealt[-1] -= 1
            return plan_stages(ranks, layers, schedule, virtual=own, each=each, counts=dealt)

        names = ["1f1b", *get_args(ScheduleName)] if wish == "auto" else [wish]
        owns = [virtual] if virtual or each or counts else _VIRTUAL
        options = itertools.product(names, owns, (False, True))
        plain = ("interleaved_1f1b", 1)  # which is 1f1b, with more in flight
        options_left = (one for one in options if one[:2] != plain or wish != "auto")
        return list(dict.fromkeys(map(plan, self._passing(options_left, plan))))

    def _micro_batch(self, *chosen: Any) -> list[int]:
        stages, train = chosen[4], self.config.train
        batch, data = train.global_batch_size, self.world_size // math.prod(chosen[:4])
        resolve = stages.micro_batch_size if stages.ranks > 1 else resolve_micro_batch
        wish = train.micro_batch_size
        if "micro_batch" in self._search and wish is None and batch % data == 0:
            share = batch // data
            if sizes := [size for size in _divisors(share) if stages.takes(share // size)]:
                return sizes
        return [
            resolve(batch, one, data)
            for one in self._passing([wish], lambda w: resolve(batch, w, data))
        ]

    def _expert(self, *chosen: Any) -> list[int]:
        experts = self.config.model.moe.num_experts or 1
        sizes = self._open("expert", _divisors(math.gcd(experts, self.world_size // chosen[0])))
        return self._passing(sizes, lambda n: self.layout(self._sizes(*chosen[:4], expert=n)))

    def _expert_tensor(self, *chosen: Any) -> list[int]:
        model, expert = self.config.model, chosen[6]
        width = model.expert_width if model.moe_layers else 1
        most = math.gcd(width, self.per_node, self.world_size // chosen[0] // expert)
        return self._passing(
            self._open("expert_tensor", _divisors(most)),
            lambda n: self.layout(self._sizes(*chosen[:4], expert=expert, expert_tensor=n)),
        )

    def _dispatcher(self, *chosen: Any) -> list[str]:
        given = self.config.ep_plan.dispatcher
        if "dispatcher" in self._search and given == "alltoall" and chosen[6] > 1:
            return ["alltoall", "mc2", "allgather"]
        return [given]

    def _shard_sizes(self, axis: str, chosen: tuple[Any, ...]) -> list[int]:
        sizes = self._sizes(*chosen[:4], expert=chosen[6], expert_tensor=chosen[7])
        wishes = [getattr(sizes, axis)]
        has_weights = axis == "fsdp" or self.config.model.moe_layers
        if "sharding" in self._search and wishes == ["auto"] and has_weights:
            wishes += ["node"] * (self.per_node < self.world_size) + [1]
        layouts = (self.layout(sizes._replace(**{axis: wish})) for wish in wishes)
        return list(dict.fromkeys(getattr(layout, axis) for layout in layouts))

    def _fsdp(self, *chosen: Any) -> list[int]:
        return self._shard_sizes("fsdp", chosen)

    def _expert_fsdp(self, *chosen: Any) -> list[int]:
        return self._shard_sizes("expert_fsdp", chosen)

    def _keep_gathered(self, *chosen: Any) -> list[bool]:
        config, plan = self.config, self.config.fsdp_plan
        if (wish := config.parallel.keep_weights_gathered) != "auto":
            return [bool(wish)]
        stage = self.world_size // chosen[0]
        spread = chosen[6] * chosen[7] if config.model.moe_layers else stage
        no_units = plan == FsdpPlanConfig() and stage == chosen[1] == spread
        frees = plan.reshard_after_forward is True or plan.cpu_offload or plan.hook_modules
        once = config.train.global_batch_size * math.prod(chosen[:4]) == self.world_size * chosen[5]
        the_same = no_units or (once and chosen[9] == chosen[10] == 1)
        return [False] if the_same or frees else [False, True]

    def _recompute(self, pipeline: int, *_: Any) -> list[Recompute]:
        """From the least to the most."""
        plan, layers = self.config.recompute_plan, self.config.model.num_layers
        if "recompute" not in self._search or plan.apply_modules:
            return [Recompute.of(plan)]
        blocks = sorted({layers * eighths // 8 for eighths in range(1, 8)} - {0})
        some = [Recompute("full", count) for count in blocks if pipeline == 1]
        return [Recompute("none"), Recompute("selective"), *some, Recompute("full")]


def _distance(wish: Any, option: Any) -> float:
    if isinstance(wish, Stages):
        own = (len(one.layer_counts) // one.ranks for one in (wish, option))
        return (wish.schedule != option.schedule) + _distance(*own) / 10 + (wish != option) / 1e3
    if isinstance(wish, Recompute):
        return (wish != option) + (wish.kind != option.kind)
    if isinstance(wish, str | bool):
        return wish != option
    return abs(math.log(option / wish)) + (option > wish) / 100
