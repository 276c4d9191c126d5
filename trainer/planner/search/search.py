"""Ranks the layouts. A small space is gone through whole, and a large one best first."""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.errors import UserError, listed
from meshmoe.trainer.planner.cost.machine import Machine
from meshmoe.trainer.planner.cost.memory.peak import Memory, peak_memory
from meshmoe.trainer.planner.cost.shapes import Setting, Shapes
from meshmoe.trainer.planner.cost.timing import Time, step_time
from meshmoe.trainer.planner.search.choice import Choice, Recompute
from meshmoe.trainer.planner.search.space import Space

# Counted in layouts, and not in seconds: every rank must come to the same answer.
MOST_TRIED = 1500
_LEADERS = 3  # a search ends when the neighbours of so many of its best are all tried
_KEPT = 8  # and passes over what is slower than so many that fit
_FIRST_TURNS, _BEHIND = 4, 1.3  # after those, one that is so much slower than another ends too
_REACH = 2  # a neighbour's size is at most so many options away
_COUNTS_IN_TURN, _MOST_NODES = 24, 1 << 14

Score = tuple[float, float]  # the bytes by which it does not fit, and its seconds


class Estimate(NamedTuple):
    setting: Setting
    memory: Memory
    time: Time

    @property
    def choice(self) -> Choice:
        return self.setting.choice

    @property
    def excess(self) -> float:
        return max(0, self.memory.peak - self.setting.shapes.machine.usable)

    @property
    def tokens_per_second(self) -> float:
        train = self.setting.shapes.config.train
        return train.global_batch_size * train.seq_length / self.time.total

    @property
    def score(self) -> Score:
        return self.excess, self.time.total


class Search:
    """`config` has its vocabulary, and `parallel.search` says what is open."""

    def __init__(
        self, config: RunConfig, machine: Machine, separates_documents: bool = False
    ) -> None:
        self.config, self.machine = config, machine
        self.space = Space(config, machine.world_size, machine.per_node)
        self.shapes = Shapes(config, machine, separates_documents)
        self._tried: dict[Choice, Estimate] = {}
        self._least_seconds = functools.cache(lambda one: step_time(self.setting(one)).total)
        self.whole = False  # whether every layout was tried

    def setting(self, choice: Choice) -> Setting:
        return Setting(self.shapes, choice, self.space.layout(choice.sizes))

    def estimate(self, choice: Choice) -> Estimate:
        setting = self.setting(choice)
        return Estimate(setting, peak_memory(setting), step_time(setting))

    def _plain(self, choice: Choice) -> Choice:
        return choice._replace(recompute=self.space.options(choice[:-1])[0])

    def _settled(self, choice: Choice) -> Estimate:
        """With the least recompute that fits, or else the most."""
        options = self.space.options(choice[:-1])
        if (key := self._plain(choice)) not in self._tried:
            usable = self.machine.usable

            @functools.cache
            def memory(option: Recompute) -> tuple[Setting, Memory]:
                setting = self.setting(choice._replace(recompute=option))
                return setting, peak_memory(setting, math.inf if option == options[-1] else usable)

            def fits(option: Recompute) -> bool:
                return memory(option)[1].peak <= usable

            hopeful = options if fits(options[0]) or fits(options[-1]) else []
            setting, needs = memory(next(filter(fits, hopeful), options[-1]))
            self._tried[key] = Estimate(setting, needs, step_time(setting))
        return self._tried[key]

    def ranked(self, most_tried: int = MOST_TRIED) -> list[Estimate]:
        """What fits, the fastest first, and then the rest that was tried, the smallest first."""
        self.any_layout()
        few = list(itertools.islice(self.space.layouts(), most_tried + 1))
        self.whole = len(few) <= most_tried
        if self.whole:
            for choice in few:
                self._settled(choice)
        else:
            self._explore(most_tried, lambda: False)
        return sorted(self._tried.values(), key=lambda one: (one.score, one.memory.peak))

    @property
    def tried(self) -> int:
        return len(self._tried)

    def any_layout(self) -> Choice:
        if (choice := next(self.space.completions(), None)) is None:
            raise self._refusal()
        return choice

    def _refusal(self) -> UserError:
        train, ranks = self.config.train, self.machine.world_size
        if near := self.space.nearest_batches():
            micro = f" in micro-batches of {train.micro_batch_size}" * bool(train.micro_batch_size)
            return UserError(
                f"No layout of {ranks} ranks divides train.global_batch_size="
                f"{train.global_batch_size}{micro}. The nearest that work: {listed(near)}."
            )
        return self.space.refusal or UserError(
            f"A pipeline's schedule or stages are set, but with these pins, a world of {ranks} has "
            "no pipeline. Remove those keys, or set parallel.pipeline_parallel_size to 2 or more."
        )

    def _seeds(self, pipeline: int) -> Iterator[Choice]:
        """The usual recipes, or what the pins leave of them."""
        world, node = self.machine.world_size, self.machine.per_node
        one, two = Stages("1f1b", 1, (1,)), Stages("interleaved_1f1b", 1, (1, 1))
        fsdp = Choice(
            pipeline, 1, 1, 1, one, 1, 1, 1, "alltoall", world, world, False, Recompute("none")
        )
        recipes = [fsdp._replace(micro_batch=4), fsdp._replace(tensor=node, expert=world)]
        for stages, expert, keep in itertools.product((one, two), (node, world), (False, True)):
            recipes.append(fsdp._replace(stages=stages, expert=expert, keep_gathered=keep))
        yield from filter(None, (self.space.nearest(like, (pipeline,)) for like in recipes))

    def _neighbours(self, choice: Choice) -> Iterator[Choice]:
        """One field changes. Whether to keep weights gathered often turns with some of them."""
        layout, world = self.space.layout(choice.sizes), self.machine.world_size
        same = choice._replace(  # what is sharded over all ranks stays so
            fsdp=choice.fsdp if layout.size("replicate") > 1 else world,
            expert_fsdp=choice.expert_fsdp if layout.size("expert_replicate") > 1 else world,
        )
        flipped = same._replace(keep_gathered=not choice.keep_gathered)
        for field, name in list(enumerate(Choice._fields))[1:-1]:
            options = self.space.options(choice[:field])
            place = options.index(choice[field])
            if isinstance(choice[field], int):
                options = options[max(0, place - _REACH) : place + _REACH + 1]
            likes = [same, flipped][: 1 + (name in ("micro_batch", "expert"))]
            for option, like in itertools.product(options, likes):
                if other := self.space.nearest(like, (*choice[:field], option)):
                    yield other

    def _explore(self, most_tried: int, enough: Callable[[], bool]) -> None:
        """Each number of pipeline ranks is searched apart, in turns, as little carries over."""
        islands = [
            {(one := self._settled(seed)).choice: one.score for seed in self._seeds(pipeline)}
            for pipeline in self.space.options(())
        ]
        expanded: set[Choice] = set()
        for turn in itertools.count():
            best = min((score for scores in islands for score in scores.values()), default=(1, 0))
            if not best[0] and turn >= _FIRST_TURNS:
                bar = _BEHIND * best[1]
                islands = [one for one in islands if one and min(one.values())[1] < bar]
            leaders = (heapq.nsmallest(_LEADERS, one, key=one.__getitem__) for one in islands)
            untried = (
                next(itertools.filterfalse(expanded.__contains__, few), None) for few in leaders
            )
            turns = [pair for pair in zip(untried, islands, strict=True) if pair[0] is not None]
            if not turns:
                return
            for choice, scores in turns:
                if self.tried >= most_tried or enough():
                    return
                assert choice is not None
                expanded.add(choice)
                self._expand(choice, scores)

    def _expand(self, choice: Choice, scores: dict[Choice, Score]) -> None:
        """Time is quicker to work out than memory, and rules most neighbours out."""
        for other in self._neighbours(choice):
            bar = heapq.nsmallest(_KEPT, scores.values())[_KEPT - 1 :]
            if not bar or bar[0][0] or self._least_seconds(self._plain(other)) < bar[0][1]:
                estimate = self._settled(other)
                scores[estimate.choice] = estimate.score

    def anything_fits(self) -> bool:
        def found() -> bool:
            return any(not one.excess for one in self._tried.values())

        self._explore(MOST_TRIED // 10, found)
        return found()

    def fewest_nodes(self) -> tuple[int, bool] | None:
        """More nodes on which something fits, and whether every smaller number has been tried."""
        parallel = replace(self.config.parallel, world_size="auto", data_parallel_size="auto")
        config = replace(self.config, parallel=parallel)
        a_node = self.machine.per_node * self.machine.usable
        nodes = max(self.machine.nodes + 1, math.ceil(self.shapes.state_bytes / a_node))
        valid = 0
        while nodes <= _MOST_NODES:
            search = Search(config, self.machine.with_nodes(nodes), self.shapes.separates_documents)
            if search.anything_fits():
                return nodes, valid < _COUNTS_IN_TURN
            valid += bool(search.tried) or nodes > 64 * self.machine.nodes + 256
            nodes = nodes + 1 if valid < _COUNTS_IN_TURN else 1 << nodes.bit_length()
        return None
