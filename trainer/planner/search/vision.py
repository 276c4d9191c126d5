"""Searches the vision encoder's layout together with the decoder's.

`SplitSearch` is the decoder's search for one division of the ranks between the two parts. It gives
each layout of the decoder the fastest layout of the encoder that fits beside it. `VisionSearch`
runs that for hetero_parallel, and for the most promising numbers of ranks under dist_train.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.mfu import run_flops_per_token
from meshmoe.trainer.planner.cost.encoder import encoder_flops
from meshmoe.trainer.planner.cost.machine import Machine
from meshmoe.trainer.planner.cost.memory.peak import Memory
from meshmoe.trainer.planner.cost.profile import ModelProfile
from meshmoe.trainer.planner.cost.setting import Setting
from meshmoe.trainer.planner.cost.timing import Time, step_time
from meshmoe.trainer.planner.cost.vision import Encoders, Vision, VisionEstimate
from meshmoe.trainer.planner.search import vision_space
from meshmoe.trainer.planner.search.best_first import MOST_TRIED, Estimate, Search
from meshmoe.trainer.planner.search.choice import Choice

# Under dist_train, so many numbers of ranks get the usual recipes, and the best few a search.
_SCREENED, _SEARCHED = 6, 2


def make_search(config: RunConfig, machine: Machine, profile: ModelProfile) -> Search:
    """Return the search that suits the model: with an encoder's layout, if there is one."""
    has_encoder = config.model.vision or (profile.teacher and profile.teacher.model.vision)
    return (VisionSearch if has_encoder else Search)(config, machine, profile)


class SplitSearch(Search):
    """Searches both layouts, on the ranks that the config gives each part."""

    @functools.cached_property
    def _encoders(self) -> list[list[Encoders]]:
        """The encoder's layouts, by how many ranks split a micro-batch, and from fast to small."""
        config, teacher = self.config, self.profile.teacher
        decoder = Layout(self.space.world_size, ranks_per_node=self.space.per_node)
        if self.profile.images is None:  # it is idle, so there is nothing to choose
            plan = config.vision_plan
            return [[Encoders(self.workload, plan, plan.encoder_layout(decoder))]]
        groups: dict[int, list[Encoders]] = {}
        for plan, layout in vision_space.encoder_plans(
            config, decoder, teacher.model if teacher else None
        ):
            try:
                one = Encoders(self.workload, plan, layout)
            except UserError:  # its modules may not take the tensor size
                if not groups:
                    raise
            else:
                groups.setdefault(layout.size("sequence"), []).append(one)
        return sorted(map(_pareto_front, groups.values()), key=lambda one: _seconds_alone(one[0]))

    def _reserved(self, choice: Choice) -> float:
        fastest, wish = self._encoders[0][0], self.config.vision_plan.max_saved_patches
        saved = 0 if wish == "auto" else min(wish, fastest.own.most_patches)
        return sum(Vision(fastest, self.setting(choice)).beside_decoder(saved))

    def _step_seconds(self, setting: Setting) -> float:
        time = step_time(setting)
        # Only under dist_train does the fastest layout depend on the decoder's.
        groups = self._encoders if self.config.vision_plan.own_ranks else self._encoders[:1]
        visions = (Vision(group[0], setting) for group in groups)
        return min(one.time(time, one.encoders.own.most_patches).total for one in visions)

    def _estimate(self, setting: Setting, memory: Memory) -> Estimate:
        time = step_time(setting)
        best = _first_that_fits(self._encoders[0], setting, memory, time)
        for group in self._encoders[1:]:
            other = _first_that_fits(group, setting, memory, time)
            if other.score < best.score:
                best = other
            elif not best.excess:  # the rest are slower still
                break
        return best


def _first_that_fits(
    layouts: list[Encoders], setting: Setting, memory: Memory, time: Time
) -> Estimate:
    """Add to a decoder's estimate the encoder's first layout that fits, or else its last."""
    for encoders in layouts:
        vision = Vision(encoders, setting)
        saved = vision.saved_patches(memory)
        part = VisionEstimate(vision, saved, memory.peak + sum(vision.beside_decoder(saved)))
        estimate = Estimate(setting, vision.memory(memory, saved), vision.time(time, saved), part)
        if not estimate.excess:
            break
    return estimate


def _seconds_alone(encoders: Encoders) -> float:
    own = encoders.own
    return sum(one.seconds for one in (own.gather, own.forward(1), own.backward(1), own.reduce))


def _pareto_front(layouts: list[Encoders]) -> list[Encoders]:
    """Sort layouts by time, and keep those that need less memory than all before them.

    The default micro-batch comes first: a larger one gains next to nothing.
    """

    def order(one: Encoders) -> tuple[bool, float]:
        return one.plan.micro_batch_size is not None, _seconds_alone(one)

    front: list[Encoders] = []
    for one in sorted(layouts, key=order):
        if not front or sum(one.at_peak(0)) < sum(front[-1].at_peak(0)):
            front.append(one)
    return front


class VisionSearch(Search):
    """Searches both layouts, and how the parts divide the ranks."""

    @property
    def tried(self) -> int:
        return sum(one.tried for one in self._splits)

    @functools.cached_property
    def _counts(self) -> list[int]:
        has_images = self.profile.images is not None
        return vision_space.own_rank_counts(self.config, self.machine, has_images=has_images)

    @functools.cached_property
    def _splits(self) -> list[SplitSearch]:
        """The divisions of the ranks that have a valid layout, hetero_parallel first."""
        shared = list(self._valid([count for count in self._counts if not count]))
        apart = self._valid(sorted(filter(None, self._counts), key=self._unevenness))
        return shared + list(itertools.islice(apart, _SCREENED))

    def _valid(self, counts: list[int]) -> Iterator[SplitSearch]:
        for count in counts:
            config = vision_space.with_own_ranks(self.config, count)
            with contextlib.suppress(UserError):
                vision_space.simplest(config, self.machine)
                yield SplitSearch(config, self.machine, self.profile)

    @functools.cached_property
    def _encoder_share(self) -> float:
        """The encoder's fraction of a step's FLOPs."""
        train, teacher = self.config.train, self.profile.teacher
        decoder = run_flops_per_token(self.config, teacher.model if teacher else None)
        encoder = encoder_flops(self.workload)
        return encoder / (encoder + decoder * train.global_batch_size * train.seq_length)

    def _unevenness(self, own_ranks: int) -> tuple[bool, float]:
        """Rate a division by its busier part's FLOPs a rank. A large cluster's goes by nodes."""
        machine, share = self.machine, self._encoder_share
        splits_a_node = machine.nodes > 2 and own_ranks % machine.per_node > 0
        decoder_ranks = max(1, machine.world_size - own_ranks)
        return splits_a_node, max(share / own_ranks, (1 - share) / decoder_ranks)

    def ranked(self, most_tried: int = MOST_TRIED) -> list[Estimate]:
        if not self._splits:  # this raises the reason
            has_images = self.profile.images is not None
            vision_space.any_layout(self.config, self.machine, has_images=has_images)
        found: dict[SplitSearch, list[Estimate]] = {}
        refusals: list[UserError] = []

        def run(search: SplitSearch, budget: int) -> None:
            try:
                if estimates := search.ranked(budget):
                    found[search] = estimates
            except UserError as error:
                refusals.append(error)

        for search in self._splits:
            run(search, 0)
        if not found and refusals:
            raise refusals[0]
        most_even = next((one for one in found if one.config.vision_plan.own_ranks), None)
        order = sorted(found, key=lambda search: found[search][0].score)
        for place, search in enumerate(order):
            if place == 0 or not search.config.vision_plan.own_ranks:
                run(search, most_tried)
            elif place < _SEARCHED or search is most_even or self.machine.nodes == 1:
                run(search, most_tried // 10)
        self.exhaustive = len(self._counts) <= _SCREENED and all(
            one.exhaustive for one in self._splits
        )
        return sorted(
            itertools.chain(*found.values()), key=lambda one: (one.score, one.memory.peak)
        )

    def anything_fits(self) -> bool:
        return any(one.anything_fits() for one in self._splits[: 1 + _SEARCHED])

    def resumed(self, saved: RunConfig) -> Estimate | None:
        config, plan = self.config, self.config.vision_plan
        if self.profile.images is not None:
            kept = {key: getattr(saved.vision_plan, key) for key in vision_space.CHOSEN}
            changed = (key for key, value in kept.items() if value != getattr(plan, key))
            if not all(vision_space.is_open(config, key) for key in changed):
                return None
            search = [
                one for one in config.parallel.search if one not in vision_space.CHOSEN.values()
            ]
            parallel = replace(config.parallel, search=search)
            config = replace(config, parallel=parallel, vision_plan=replace(plan, **kept))
        elif saved.vision_plan.own_ranks:
            return None
        return SplitSearch(config, self.machine, self.profile).resumed(saved)
