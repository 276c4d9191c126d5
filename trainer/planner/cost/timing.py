"""The seconds of a step on its slowest rank, by part."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from meshmoe.trainer.config.layout import AxisLayout
from meshmoe.trainer.planner.cost import bubble, work
from meshmoe.trainer.planner.cost.machine import Machine
from meshmoe.trainer.planner.cost.shapes import Layer, Part, Setting, count_layers
from meshmoe.trainer.planner.cost.traffic import Beside, Flow, flows_by_rank


class Time(NamedTuple):
    compute: float
    recompute: float
    traffic: dict[str, float]  # by axis
    hidden: float  # of the traffic, behind computation
    optimizer: float
    bubble: float = 0

    @property
    def total(self) -> float:
        exposed = sum(self.traffic.values()) - self.hidden
        return self.compute + self.recompute + exposed + self.optimizer + self.bubble


def on_a_node(line: AxisLayout, machine: Machine) -> int:
    """Of a group's ranks, how many share a node. If all do, it does not cross the network."""
    if machine.nodes == 1 or machine.per_node % (line.size * line.stride) == 0:
        return line.size
    return max(1, min(line.size // 2, machine.per_node // line.stride))


def _seconds(flow: Flow, line: AxisLayout, machine: Machine) -> float:
    ranks, near, speeds = line.size, on_a_node(line, machine), machine.speeds
    sent, steps = flow.sent(ranks), 1 if flow.collective == "send" else (1 + math.log2(ranks)) / 2
    if near == ranks:
        link = speeds.within[flow.collective]
        return flow.calls * steps * link.latency + sent / link.bandwidth
    # A ring leaves a node once, and has all of its ranks' links for that.
    shares = {"send": 1, "all_to_all": (ranks - near) / (ranks - 1)}
    link = speeds.across[flow.collective]
    seconds = sent * shares.get(flow.collective, 1 / near) / link.bandwidth
    if near > 1:
        seconds = max(seconds, sent / speeds.within[flow.collective].bandwidth)
    return flow.calls * steps * link.latency + seconds


def _of_a_layer(setting: Setting, layer: Layer) -> tuple[work.Passes, float, float]:
    units = list(enumerate(setting.layer_units(layer)))
    copies, update = (
        sum(cost(setting, unit, experts=bool(n), root=False) for n, unit in units)
        for cost in (work.sharding, work.update)
    )
    return work.layer_passes(setting, layer), copies, update


def _of_the_ends(setting: Setting, part: Part) -> tuple[work.Passes, float, float]:
    copies, update = (
        cost(setting, setting.root(part), experts=False, root=True)
        for cost in (work.sharding, work.update)
    )
    return work.end_passes(setting, part), copies, update


def _hidden(setting: Setting, waits: dict[Beside, float], passes: work.Passes, depth: int) -> float:
    """A CPU moves data with the cores that compute, so there nothing is hidden."""
    if setting.shapes.on_cpu:
        return 0
    count, one = setting.micro_batches, sum(passes[:4])
    but_one = 1 - 1 / (depth + 1)  # the first gather and the last reduction have no cover
    covers: dict[Beside, tuple[float, float]] = {
        "layers": (count * one, but_one),
        "one pass": (one, but_one),
        "attention": (count * passes.attention, 1 - 1 / (2 * setting.layout.ring)),
        "experts": (count * passes.experts, 1 - 1 / setting.chunks),
    }
    return sum(min(cover, waits.get(key, 0)) * share for key, (cover, share) in covers.items())


def _bubble(
    setting: Setting, slowest: work.Passes, waiting: float, of_layer: Callable[[Layer], work.Passes]
) -> float:
    """`waiting` is for a micro-batch's traffic, on the rank whose passes are `slowest`."""
    stages, count = setting.choice.stages, setting.micro_batches
    if stages.ranks == 1:
        return 0

    def seconds(passes: work.Passes) -> bubble.Seconds:
        half = waiting / 2 * sum(passes[:4]) / sum(slowest[:4])
        inputs = passes.inputs + passes.again
        return bubble.Seconds(passes.forward + half, inputs + half, passes.weights)

    @functools.cache
    def of_stage(part: Part) -> bubble.Seconds:
        rows = [[times * one for one in of_layer(layer)] for layer, times in part.layers]
        ends = work.end_passes(setting, part)
        return seconds(work.Passes(*map(sum, zip(ends, *rows, strict=True))))

    if not bubble.playable(stages, count):
        return bubble.when_even(stages, count, seconds(slowest))
    parts = setting.shapes.parts(stages, setting.choice.recompute)
    return bubble.played(stages, count, list(map(of_stage, parts)))


def step_time(setting: Setting) -> Time:
    machine, lines, count = setting.shapes.machine, setting.layout.lines, setting.micro_batches
    of_layer = functools.cache(functools.partial(_of_a_layer, setting))
    late = setting.shapes.costs.late
    timed: dict[int, list[tuple[Flow, float]]] = {}
    ranks: list[tuple[Time, work.Passes, float]] = []
    for rank, groups in flows_by_rank(setting).items():
        parts = setting.ranks[rank]
        pieces = [(of_layer(layer), times) for layer, times in count_layers(parts).items()]
        pieces += [(_of_the_ends(setting, part), 1) for part in parts if part.first or part.last]
        rows = ([times * one for one in (*piece[0], *piece[1:])] for piece, times in pieces)
        *seconds, copies, update = map(sum, zip(*rows, strict=True))
        passes, traffic = work.Passes(*seconds), dict[str, float]()
        waits: dict[Beside, float] = {}
        in_passes = 0.0
        for flows, times in groups:
            if id(flows) not in timed:
                timed[id(flows)] = [
                    (one, _seconds(one, lines[one.axis], machine) + one.calls * late)
                    for one in flows
                ]
            for flow, each in timed[id(flows)]:
                traffic[flow.axis] = traffic.get(flow.axis, 0) + times * each
                waits[flow.beside] = waits.get(flow.beside, 0) + times * each
                in_passes += times * each * (flow.calls >= count)
        hidden = _hidden(setting, waits, passes, sum(part.depth for part in parts))
        compute = count * sum(passes[:3]) + copies
        time = Time(compute, count * passes.again, traffic, hidden, update)
        ranks.append((time, passes, max(0, in_passes - hidden) / count))
    time, passes, waiting = max(ranks, key=lambda one: one[0].total)
    idle = _bubble(setting, passes, waiting, lambda layer: of_layer(layer)[0])
    return time._replace(bubble=idle * setting.shapes.costs.idle)
