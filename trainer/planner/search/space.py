"""Enumerates the layouts that the pins allow, as a tree with one level for each field of `Choice`.

The trainer's checks of a config decide what is valid. Those that need the model's modules, such as
whether a layer's width divides, come later, when the search asks for the model's profile.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

from meshmoe.models.config import divisors
from meshmoe.trainer.config.layout import (
    Layout,
    Sizes,
    require_divides,
    require_heads,
    require_length,
    require_recurrent_heads,
    resolve_layout,
    with_dispatch_nodes,
    with_replicated_heads,
)
from meshmoe.trainer.config.micro_batch import choose_micro_batch, micro_batch_sizes
from meshmoe.trainer.config.parallel import ParallelConfig, Searched
from meshmoe.trainer.config.plans import FsdpPlanConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.stages import ScheduleName, Stages, distribute_layers, plan_stages
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.planner.cost.machine import Machine
from meshmoe.trainer.planner.search.choice import Choice, Recompute

_FIRST_AXES: tuple[Searched, ...] = "pipeline", "tensor", "ulysses", "ring"
_STAGES_PER_RANK = 1, 2, 3, 4, 6, 8
_divisors = functools.cache(divisors)


def asks_for_a_pipeline(parallel: ParallelConfig) -> bool:
    """Return whether the config names a schedule or stages, which only a pipeline has."""
    several = (parallel.virtual_pipeline_size or 1) > 1 or parallel.layers_per_virtual_stage
    return bool(parallel.pipeline_schedule != "auto" or several or parallel.layers_per_stage)


class Space:
    """The tree of layouts. A field's method takes the fields before it, and lists its options."""

    def __init__(
        self, config: RunConfig, world_size: int, per_node: int, *, on_cpu: bool = False
    ) -> None:
        self._on_cpu = on_cpu
        self.config, self.world_size, self.per_node = config, world_size, per_node
        self._search, self._given = set(config.parallel.search), config.parallel.sizes
        self._refusal: UserError | None = None  # what ended the first and simplest branch
        self._known: dict[tuple[Any, ...], Sequence[Any]] = {}
        self._fields: list[Callable[..., Sequence[Any]]] = [
            *[self._axis] * len(_FIRST_AXES),
            self._stages,
            self._micro_batch,
            self._expert,
            self._expert_tensor,
            self._dispatcher,
            self._overlap,
            self._redundant_experts,
            self._fsdp,
            self._expert_fsdp,
            self._keep_gathered,
            self._recompute,
        ]
        self.layout = functools.cache(self._layout)
        self.dispatch_layout = functools.cache(self._dispatch_layout)
        self._stages_on = functools.cache(self._plan_stages)

    @staticmethod
    def of(config: RunConfig, machine: Machine) -> "Space":
        """Return the decoder's layouts, on the ranks that a vision encoder leaves it."""
        ranks = machine.world_size - config.vision_plan.own_ranks
        return Space(
            config, ranks, min(machine.per_node, ranks), on_cpu=machine.device_type == "cpu"
        )

    def options(self, chosen: tuple[Any, ...]) -> Sequence[Any]:
        """Return the valid values of the field that follows those already chosen."""
        if chosen not in self._known:
            self._known[chosen] = self._fields[len(chosen)](*chosen)
        return self._known[chosen]

    def completions(
        self, chosen: tuple[Any, ...] = (), like: Choice | None = None
    ) -> Iterator[Choice]:
        """Yield all layouts that start with `chosen`, those nearest to `like` first."""
        if len(chosen) == len(Choice._fields):
            yield Choice(*chosen)
            return
        options = self.options(chosen)
        if like is not None and len(options) > 1:
            options = sorted(options, key=functools.partial(_distance, like[len(chosen)]))
        for option in options:
            yield from self.completions((*chosen, option), like)

    def layouts(self) -> Iterator[Choice]:
        """Yield every layout once, with its least recompute."""
        return (one for one in self.completions() if one.recompute == self.options(one[:-1])[0])

    def nearest(self, like: Choice, chosen: tuple[Any, ...] = ()) -> Choice | None:
        return next(self.completions(chosen, like), None)

    def any_layout(self) -> Choice:
        """Return the simplest layout, or raise the reason why there is none."""
        if (choice := next(self.completions(), None)) is not None:
            return choice
        train, ranks = self.config.train, self.world_size
        if near := self._nearest_batches():
            micro = (
                f" in micro-batches of {train.micro_batch_size}" if train.micro_batch_size else ""
            )
            raise UserError(
                f"No layout of {ranks} ranks divides train.global_batch_size="
                f"{train.global_batch_size}{micro}. The nearest that work: {listed(near)}."
            )
        raise self._refusal or UserError(
            f"A pipeline's schedule or stages are set, but with these pins, a world of {ranks} has "
            "no pipeline. Remove those keys, or set parallel.pipeline_parallel_size to 2 or more."
        )

    def _nearest_batches(self) -> list[int]:
        """Return the nearest global batch sizes that some layout divides, if none divides ours."""
        train, found = self.config.train, set[int]()
        shapes: list[tuple[Any, ...]] = [()]
        for _ in range(len(_FIRST_AXES) + 1):
            shapes = [(*chosen, option) for chosen in shapes for option in self.options(chosen)]
        for stages, ranks_per_sequence in {(chosen[4], math.prod(chosen[:4])) for chosen in shapes}:
            step = self.world_size // ranks_per_sequence * (train.micro_batch_size or 1)
            near, most = train.global_batch_size // step, stages.min_micro_batches + stages.ranks
            counts = range(max(1, near - most), near + most + 1)
            found |= {count * step for count in counts if stages.takes(count)}
        if train.global_batch_size in found:
            return []
        below = sorted(size for size in found if size < train.global_batch_size)
        return below[-1:] + sorted(found - set(below))[:1]

    def _passing(self, options: Iterable[Any], check: Callable[[Any], object]) -> list[Any]:
        """Return the options that `check` does not refuse."""
        passed, first = [], None
        for option in options:
            try:
                check(option)
            except UserError as error:
                first = first or error
            else:
                passed.append(option)
        if not passed:
            self._refusal = self._refusal or first
        return passed

    def _dispatch_layout(self, sizes: Sizes, dispatcher: Any) -> Layout:
        plan = replace(self.config.ep_plan, dispatcher=dispatcher)
        return with_dispatch_nodes(self.layout(sizes), plan)

    def _layout(self, sizes: Sizes) -> Layout:
        layout = resolve_layout(self.world_size, self.per_node, sizes)
        return with_replicated_heads(layout, self.config.model)

    def _sizes(self, *shape: int, **more: Any) -> Sizes:
        """Return the sizes chosen so far. The others are as pinned, or else 1."""
        return self._given._replace(**dict(zip(_FIRST_AXES, shape, strict=False)), **more)

    def _open(self, name: Searched, sizes: Iterable[int]) -> Iterable[int]:
        given = getattr(self._given, name)
        return sizes if name in self._search and given == 1 else [given]

    def _axis(self, *before: int) -> list[int]:
        name = _FIRST_AXES[len(before)]
        sizes = _divisors(self.world_size // math.prod(before))
        if name == "tensor":  # its traffic overlaps no computation, so it stays inside a node
            sizes = [size for size in sizes if self.per_node % size == 0]
        return self._passing(self._open(name, sizes), lambda size: self._check(*before, size))

    def _check(self, *shape: int) -> None:
        model, sizes = self.config.model, self._sizes(*shape)
        layout = self.layout(sizes if len(shape) == len(_FIRST_AXES) else sizes._replace(data=None))
        if model.attention_layers:
            require_heads(model, sizes.tensor, sizes.ulysses)
        require_recurrent_heads(model, sizes.tensor, sizes.ulysses)
        require_length(self.config.train.seq_length, sizes)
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
            """With `light`, move a layer off the last stage, whose head may cost several."""
            schedule, local, light = option
            spread = counts
            if local and not (each or counts) and ranks * local <= layers + 2:
                spread = distribute_layers(layers, stages := ranks * local)
                if light and spread[-1] and max(spread[:-1]) > min(spread[:-1]):
                    spread[max(n for n in range(stages - 1) if spread[n] < max(spread))] += 1
                    spread[-1] -= 1
            return plan_stages(ranks, layers, schedule, virtual=local, each=each, counts=spread)

        names = ["1f1b", *get_args(ScheduleName)] if wish == "auto" else [wish]
        local_counts = [virtual] if virtual or each or counts else _STAGES_PER_RANK
        options = itertools.product(names, local_counts, (False, True))
        plain = ("interleaved_1f1b", 1)  # that is only 1f1b with more micro-batches in flight
        options_left = (one for one in options if one[:2] != plain or wish != "auto")
        return list(dict.fromkeys(map(plan, self._passing(options_left, plan))))

    def _micro_batch(self, *chosen: Any) -> list[int]:
        config, sizes = self.config, self._dividing_micro_batches(*chosen)
        sequences = config.train.global_batch_size * math.prod(chosen[:4]) // self.world_size
        check = config.optimizer.require_few_micro_batches
        return self._passing(sizes, lambda size: check(sequences // size))

    def _dividing_micro_batches(self, *chosen: Any) -> list[int]:
        stages, train = chosen[4], self.config.train
        data = self.world_size // math.prod(chosen[:4])
        has_expert_axis = self._given.expert > 1 or "expert" in self._search
        if self.config.ep_plan.overlap_microbatches and stages.can_overlap and has_expert_axis:
            stages = stages.overlapping()
        is_open = "micro_batch" in self._search and train.micro_batch_size is None
        if is_open and (sizes := micro_batch_sizes(train.batch_sizes.distinct, stages, data)):
            return sizes
        resolve = functools.partial(choose_micro_batch, train, stages)
        return list(map(resolve, self._passing([data], resolve)))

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
        if "dispatcher" not in self._search or given != "alltoall" or chosen[6] == 1:
            return [given]
        layout = self.layout(self._sizes(*chosen[:4], expert=chosen[6], expert_tensor=chosen[7]))
        has_two_hops = replace(layout, dispatch_node=self.per_node).has_two_hops
        return ["alltoall", "mc2", "allgather", *(["hierarchical"] if has_two_hops else [])]

    def _overlap(self, *chosen: Any) -> list[bool]:
        stages, micro_batch, expert, _, dispatcher = chosen[4:]
        if self.config.ep_plan.overlap_microbatches:
            return self._passing([True], lambda _: expert == 1 or stages.overlapping())
        if "overlap" not in self._search or expert == 1 or dispatcher in ("mc2", "megablocks"):
            return [False]
        least = self.config.train.batch_sizes.distinct[0]
        sequences = least * math.prod(chosen[:4]) // self.world_size
        return [False, True] if stages.can_overlap and sequences > micro_batch else [False]

    def _redundant_experts(self, *chosen: Any) -> list[int]:
        plan = self.config.ep_plan
        is_open = "redundant_experts" in self._search and plan.redundant_experts == "auto"
        if not is_open or chosen[6] == 1 or plan.backend == "megablocks":
            return [plan.spare_slots]
        if plan.load_from:
            return [0, 1, 2, 4]
        return [0, 2] if self._on_cpu else [0]  # only a CPU's assumed load has been measured

    def _shard_sizes(self, axis: str, chosen: tuple[Any, ...]) -> list[int]:
        sizes = self._sizes(*chosen[:4], expert=chosen[6], expert_tensor=chosen[7])
        wishes = [getattr(sizes, axis)]
        has_weights = axis == "fsdp" or self.config.model.moe_layers
        if "sharding" in self._search and wishes == ["auto"] and has_weights:
            wishes += ["node", 1] if self.per_node < self.world_size else [1]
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
        if plan.reshard_after_forward is True or plan.cpu_offload or plan.hook_modules:
            return [False]
        one = Choice(*chosen, False, Recompute("none"))  # type: ignore[call-arg]
        stage = self.world_size // one.pipeline
        data = stage // (one.tensor * one.ulysses * one.ring)
        expert_ranks = one.expert * one.expert_tensor if config.model.moe_layers else stage
        # It changes nothing without FSDP units, or for one micro-batch with no sharded weights.
        no_units = plan == FsdpPlanConfig() and stage == one.tensor == expert_ranks
        one_micro_batch = config.train.global_batch_size == data * one.micro_batch
        if no_units or (one_micro_batch and one.fsdp == one.expert_fsdp == 1):
            return [False]
        return [False, True]

    def _recompute(self, pipeline: int, *_: Any) -> list[Recompute]:
        """List the recompute plans, from the least recompute to the most."""
        plan, layers = self.config.recompute_plan, self.config.model.num_layers
        if "recompute" not in self._search or plan.apply_modules:
            return [Recompute.of(plan)]
        blocks = sorted({layers * eighths // 8 for eighths in range(1, 8)} - {0})
        some = [Recompute("full", count) for count in blocks if pipeline == 1]
        return [Recompute("none"), Recompute("selective"), *some, Recompute("full")]


def _distance(wish: Any, option: Any) -> float:
    """Return how far an option is from the wanted value. Of two equally near, the smaller wins."""
    if option == wish:
        return 0
    if isinstance(wish, Stages):
        # The schedule counts most, then the stages on a rank, and last how the layers are spread.
        virtual = (len(one.layer_counts) // one.ranks for one in (wish, option))
        distance = _distance(wish.schedule, option.schedule) + _distance(*virtual) / 10
        return distance + 1e-3
    if isinstance(wish, Recompute):
        return 1 + _distance(wish.kind, option.kind)
    if isinstance(wish, str | bool):
        return 1
    if not (wish and option):  # 0 spare slots have no logarithm
        return wish + option
    return math.log(option / wish) + 0.01 if option > wish else math.log(wish / option)
