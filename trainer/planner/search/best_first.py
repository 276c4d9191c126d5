"""Ranks layouts by the cost model: all of them if they are few, and else by best-first search.

The best-first search starts from the usual recipes, and changes one setting of its best layouts at
a time. Each pipeline size is searched separately, as little carries over from one to another.
"""

import contextlib
import functools
import gc
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.planner.cost.machine import Machine
from meshmoe.trainer.planner.cost.memory.peak import Memory, peak_memory
from meshmoe.trainer.planner.cost.profile import ModelProfile
from meshmoe.trainer.planner.cost.setting import Setting, Workload
from meshmoe.trainer.planner.cost.timing import Time, step_time
from meshmoe.trainer.planner.cost.traffic import sent_bytes
from meshmoe.trainer.planner.cost.vision import VisionEstimate
from meshmoe.trainer.planner.search import vision_space
from meshmoe.trainer.planner.search.choice import Choice, Recompute
from meshmoe.trainer.planner.search.space import Space

# The budget is in layouts, not in seconds, because every rank must come to the same answer.
MOST_TRIED = 1500
_LEADERS = 3  # a pipeline size is done when its best so many layouts have all been expanded
_KEPT = 8  # a neighbour is skipped if it is slower than so many layouts that fit
# After so many rounds, a pipeline size is dropped if it is this much slower than the best.
_TOO_SLOW = {2: 1.5, 4: 1.3}
_OVERLAPPED = 40  # the layouts with an expert axis on which overlap is tried
_REACH = 2  # a neighbour's size is at most so many options away
_NODE_COUNTS_IN_ORDER, _MOST_NODES = 24, 1 << 14

Score = tuple[float, float]  # the bytes by which a layout does not fit, and its seconds


@contextlib.contextmanager
def _with_rare_garbage_collection() -> Iterator[None]:
    """A search keeps millions of small tuples, and collections would walk them again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class Estimate(NamedTuple):
    """What the cost model says of one layout."""

    setting: Setting
    memory: Memory
    time: Time
    encoder: VisionEstimate | None = None

    @property
    def choice(self) -> Choice:
        return self.setting.choice

    @property
    def excess(self) -> float:
        """The bytes by which it does not fit."""
        return max(0, self.memory.peak - self.setting.workload.machine.usable)

    @property
    def tokens_per_second(self) -> float:
        train = self.setting.workload.config.train
        return train.global_batch_size * train.seq_length / self.time.total

    @property
    def score(self) -> Score:
        return self.excess, self.time.total

    @property
    def sent_bytes(self) -> dict[str, float]:
        """A step's bytes by kind of collective, for the rank that sends the most."""
        sent, encoder = sent_bytes(self.setting), self.encoder
        return encoder.vision.sent_bytes(sent, encoder.saved_patches) if encoder else sent

    def applied(self, config: RunConfig) -> RunConfig:
        """Return `config` with these layouts, and nothing left to search."""
        config = self.choice.applied(config, self.setting.workload.machine.world_size)
        if config.optimizer.reuse_fp32_param and not self.setting.reuses_master:
            config = replace(config, optimizer=replace(config.optimizer, reuse_fp32_param=False))
        return replace(config, vision_plan=self.encoder.plan) if self.encoder else config

    def overrides(self) -> list[str]:
        """Return what to add to the planned command to get these layouts."""
        workload = self.setting.workload
        typed = self.choice.overrides(workload.config, workload.machine.world_size)
        if workload.config.optimizer.reuse_fp32_param and not self.setting.reuses_master:
            typed.append("optimizer.reuse_fp32_param=false")  # a run refuses it without an effect
        if self.encoder and workload.profile.images:
            typed += vision_space.overrides(self.encoder.plan)
        return typed


class Search:
    """Searches what `config.parallel.search` leaves open. The config must have its vocabulary."""

    def __init__(self, config: RunConfig, machine: Machine, profile: ModelProfile) -> None:
        self.config, self.machine, self.profile = config, machine, profile
        self.space = Space.of(config, machine)
        self.workload = Workload(config, machine, profile)
        self.exhaustive = False  # whether every layout was tried
        self._tried: dict[Choice, Estimate] = {}
        self._refusal: UserError | None = None  # why the model did not take some layout
        self._least_seconds = functools.cache(self._seconds)

    @property
    def tried(self) -> int:
        return len(self._tried)

    def setting(self, choice: Choice) -> Setting:
        layout = self.space.dispatch_layout(choice.sizes, choice.dispatcher)
        return Setting(self.workload, choice, layout)

    def estimate(self, choice: Choice) -> Estimate:
        setting = self.setting(choice)
        return self._estimate(setting, peak_memory(setting))

    def resumed(self, saved: RunConfig) -> Estimate | None:
        """Estimate a checkpoint's layout, or return None if the pins rule it out."""
        choice = Choice.of(saved)
        return self.estimate(choice) if self.space.nearest(choice) == choice else None

    def _estimate(self, setting: Setting, memory: Memory) -> Estimate:
        return Estimate(setting, memory, step_time(setting))

    def _step_seconds(self, setting: Setting) -> float:
        return step_time(setting).total

    def _reserved(self, choice: Choice) -> float:
        """Return the bytes that the decoder must leave to another part of the model."""
        return 0

    def ranked(self, most_tried: int = MOST_TRIED) -> list[Estimate]:
        """Return the layouts that fit, fastest first, and then the others, smallest first."""
        self.space.any_layout()
        layouts = list(itertools.islice(self.space.layouts(), most_tried + 1))
        self.exhaustive = len(layouts) <= most_tried
        with _with_rare_garbage_collection():
            if self.exhaustive:
                for choice in layouts:
                    self._try(choice)
            else:
                self._explore(most_tried, lambda: False)
                self._try_overlap()
        if not self._tried and self._refusal:
            raise self._refusal
        return sorted(self._tried.values(), key=lambda one: (one.score, one.memory.peak))

    def _least_recompute(self, choice: Choice) -> Choice:
        return choice._replace(recompute=self.space.options(choice[:-1])[0])

    def _seconds(self, choice: Choice) -> float:
        try:
            return self._step_seconds(self.setting(choice))
        except UserError:
            return math.inf

    def _try(self, choice: Choice) -> Estimate | None:
        """Estimate a layout, once. Return None if the model's modules refuse it."""
        key = self._least_recompute(choice)
        if key not in self._tried:
            try:
                self._tried[key] = self._with_enough_recompute(choice)
            except UserError as error:
                self._refusal = self._refusal or error
        return self._tried.get(key)

    def _with_enough_recompute(self, choice: Choice) -> Estimate:
        """Estimate a layout with the least recompute that fits, or else with the most."""
        options = self.space.options(choice[:-1])
        usable = self.machine.usable - self._reserved(choice)

        @functools.cache
        def memory(option: Recompute) -> tuple[Setting, Memory]:
            setting = self.setting(choice._replace(recompute=option))
            return setting, peak_memory(setting, math.inf if option == options[-1] else usable)

        def fits(option: Recompute) -> bool:
            try:
                return memory(option)[1].peak <= usable
            except UserError:  # a user's layer may have nothing for selective recompute
                return False

        if choice.recompute.kind == "full" and len(options) > 2:
            with contextlib.suppress(UserError):  # where selective is too little, none is too
                options = options[1:] if memory(options[1])[1].peak > usable else options
        chosen = options[-1]
        if fits(options[0]) or fits(options[-1]):
            chosen = next(filter(fits, options))
        return self._estimate(*memory(chosen))

    def _seeds(self, pipeline: int) -> Iterator[Choice]:
        """Yield the usual recipes, or the nearest layouts that the pins allow."""
        world, node = self.machine.world_size, self.machine.per_node
        plain, interleaved = Stages("1f1b", 1, (1,)), Stages("interleaved_1f1b", 1, (1, 1))
        experts = 1, 1, "alltoall", False, 0
        fsdp = Choice(pipeline, 1, 1, 1, plain, 1, *experts, world, world, False, Recompute("none"))
        recipes = [fsdp._replace(micro_batch=4), fsdp._replace(tensor=node, expert=world)]
        variations = itertools.product((plain, interleaved), (node, world), (False, True))
        for stages, expert, keep in variations:
            recipes.append(fsdp._replace(stages=stages, expert=expert, keep_gathered=keep))
        yield from filter(None, (self.space.nearest(like, (pipeline,)) for like in recipes))

    def _neighbours(self, choice: Choice) -> Iterator[Choice]:
        """Yield the layouts that differ in one field, and in what that field forces."""
        layout, world = self.space.layout(choice.sizes), self.machine.world_size
        same = choice._replace(  # what is sharded over all ranks stays so
            fsdp=choice.fsdp if layout.size("replicate") > 1 else world,
            expert_fsdp=choice.expert_fsdp if layout.size("expert_replicate") > 1 else world,
        )
        for field, name in list(enumerate(Choice._fields))[1:-1]:
            if name == "overlap":  # it would double the search, so it is tried last
                continue
            options = self.space.options(choice[:field])
            if isinstance(choice[field], int):
                index = options.index(choice[field])
                options = options[max(0, index - _REACH) : index + _REACH + 1]
            templates = [same]
            if name in ("micro_batch", "expert"):  # these often decide whether to keep gathered
                templates.append(same._replace(keep_gathered=not choice.keep_gathered))
            for option, like in itertools.product(options, templates):
                if other := self.space.nearest(like, (*choice[:field], option)):
                    yield other

    def _explore(self, most_tried: int, done: Callable[[], bool]) -> None:
        """Expand the best layout of each pipeline size in turn, until none has one left."""
        islands: list[dict[Choice, Score]] = []
        for pipeline in self.space.options(()):
            seeds = filter(None, map(self._try, self._seeds(pipeline)))
            if scores := {seed.choice: seed.score for seed in seeds}:
                islands.append(scores)
        expanded: set[Choice] = set()
        for round_number in itertools.count():
            excess, seconds = min((min(one.values()) for one in islands), default=(1, 0))
            for rounds, ratio in _TOO_SLOW.items():
                if not excess and round_number >= rounds:
                    islands = [one for one in islands if min(one.values())[1] < ratio * seconds]
            turns = []
            for scores in islands:
                leaders = heapq.nsmallest(_LEADERS, scores, key=scores.__getitem__)
                turns += [(one, scores) for one in leaders if one not in expanded][:1]
            if not turns:
                return
            for choice, scores in turns:
                if self.tried >= most_tried or done():
                    return
                expanded.add(choice)
                self._expand(choice, scores)

    def _expand(self, choice: Choice, scores: dict[Choice, Score]) -> None:
        for other in self._neighbours(choice):
            best = heapq.nsmallest(_KEPT, scores.values())
            excess, seconds = best[-1]
            # Time is quicker to estimate than memory, and rules most neighbours out.
            enough_fit = len(best) == _KEPT and not excess
            if enough_fit and self._least_seconds(self._least_recompute(other)) >= seconds:
                continue
            if estimate := self._try(other):
                scores[estimate.choice] = estimate.score

    def _try_overlap(self) -> None:
        """Overlap the best layouts' micro-batches, and explore around one that then wins."""
        field = Choice._fields.index("overlap")
        plain = self.fastest(_OVERLAPPED, lambda one: one.choice.expert > 1)
        flipped = [one.choice._replace(overlap=True) for one in plain if not one.choice.overlap]
        for choice in flipped:
            if True in self.space.options(choice[:field]):
                self._try(choice)
        if (best := self.fastest(_KEPT)) and best[0].choice in flipped:
            self._expand(best[0].choice, {one.choice: one.score for one in best})

    def fastest(
        self, count: int, admits: Callable[[Estimate], bool] = lambda _: True
    ) -> list[Estimate]:
        """Return the fastest layouts so far that fit."""
        fit = (one for one in self._tried.values() if not one.excess and admits(one))
        return heapq.nsmallest(count, fit, key=lambda one: one.time.total)

    def tried_again(self, others: Iterable[Estimate]) -> Iterator[Estimate]:
        """Estimate another search's layouts under this config, and yield those that fit."""
        estimates = (self._try(one.choice) for one in others)
        return (one for one in estimates if one is not None and not one.excess)

    def anything_fits(self) -> bool:
        def found() -> bool:
            return any(not one.excess for one in self._tried.values())

        self._explore(MOST_TRIED // 10, found)
        return found()

    def fewest_nodes(self) -> tuple[int, bool] | None:
        """Find more nodes on which a layout fits. Also say if every smaller number was tried."""
        parallel = replace(self.config.parallel, world_size="auto", data_parallel_size="auto")
        config = replace(self.config, parallel=parallel)
        node_bytes = self.machine.per_node * self.machine.usable
        nodes = max(self.machine.nodes + 1, math.ceil(self.workload.state_bytes / node_bytes))
        counted = 0
        while nodes <= _MOST_NODES:
            search = type(self)(config, self.machine.with_nodes(nodes), self.profile)
            if search.anything_fits():
                return nodes, counted < _NODE_COUNTS_IN_ORDER
            # A number of nodes that has no valid layout costs nothing, up to a point.
            if search.tried or nodes > 64 * self.machine.nodes + 256:
                counted += 1
            nodes = nodes + 1 if counted < _NODE_COUNTS_IN_ORDER else 1 << nodes.bit_length()
        return None
