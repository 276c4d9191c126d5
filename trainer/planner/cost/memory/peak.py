"""The peak of a rank's tensors: the fullest of the moments in a step at which it could be."""

import functools
import math
from typing import NamedTuple

from meshmoe.trainer.config.train import MUON_ELEMENTS
from meshmoe.trainer.parallel.pipeline.schedules import max_pending_receives
from meshmoe.trainer.planner.cost.memory.layer import LayerBytes
from meshmoe.trainer.planner.cost.memory.parts import Bytes, Scale
from meshmoe.trainer.planner.cost.memory.stage import StageBytes, Term
from meshmoe.trainer.planner.cost.order import Moment, fullest_moments
from meshmoe.trainer.planner.cost.shapes import Setting, count_layers


class Memory(NamedTuple):
    """Of the fullest rank."""

    parts: Bytes
    uneven: float  # the share of more rows than the mean that the margin allows for

    @property
    def peak(self) -> float:
        return sum(self.parts)

    @property
    def balanced(self) -> float:
        return self.peak - self.parts.margin


def _terms(stages: list[StageBytes], moment: Moment) -> list[tuple[Term, int]]:
    terms = []
    counts = zip(stages, moment.forwards, moment.backwards, moment.finished, strict=True)
    for index, (stage, forwards, backwards, finished) in enumerate(counts):
        kind = moment.kind if index == moment.stage else None
        terms += stage.terms(forwards, backwards, finished, kind)
    return terms


def _in_the_update(setting: Setting, stages: list[StageBytes]) -> Bytes:
    total = Bytes()
    for stage in stages:
        total = total.plus(stage.rest(gathered=False, begun=True, waiting=False, done=True))
    if setting.shapes.config.optimizer.kind != "muon":
        return total
    layout, units = setting.layout, setting.units
    stack: float = units["dense"].largest
    if setting.shapes.sparse:
        stack = max(units["experts"].largest / layout.expert_fsdp, units["sparse"].largest)
    at_once = min(stack, MUON_ELEMENTS) * layout.expert_tensor
    working = at_once * (3 * setting.shapes.element + 4 * (layout.expert_tensor > 1))
    return total.plus(Bytes(optimizer=4 * stack + max(4 * stack, working)))


def peak_memory(setting: Setting, enough: float = math.inf) -> Memory:
    """It looks no further than the first moment that holds more than `enough`."""
    plan, count, scale = setting.choice.stages, setting.micro_batches, Scale(setting)
    kinds = count_layers(part for own in setting.ranks.values() for part in own)
    layers = {layer: LayerBytes(setting, layer, scale) for layer in kinds}
    stage_of = functools.cache(lambda part: StageBytes(setting, part, layers, scale))
    waiting = Bytes(pipeline=max_pending_receives(plan, count) * setting.stream * setting.row)
    peak, most = Bytes(), 0.0
    for rank, parts in setting.ranks.items():
        stages = list(map(stage_of, parts))
        update = _in_the_update(setting, stages)
        moments = (_terms(stages, moment) for moment in fullest_moments(plan, count, rank))
        fullest = [((update, scale.size(update)), 1)]
        most_here = fullest[0][0][1]
        for terms in moments:
            terms.append(((waiting, waiting.pipeline), 1))
            if (size := sum([one * times for (_, one), times in terms])) > most_here:
                fullest, most_here = terms, size
                if size > enough:
                    break
        if most_here > most:
            peak, most = Bytes(), most_here
            for (level, _), times in fullest:
                peak = peak.plus(level, times)
        if most > enough:
            break
    return Memory(peak.plus(Bytes(margin=scale.uneven * peak.dispatch)), scale.uneven)
