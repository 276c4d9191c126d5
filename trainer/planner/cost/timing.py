"""Estimates the time of a step on its slowest rank, from its computation and its communication."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from meshmoe.trainer.config.layout import AxisLayout
from meshmoe.trainer.planner.cost import compute, schedule
from meshmoe.trainer.planner.cost.compute import Passes
from meshmoe.trainer.planner.cost.experts import rank_imbalance, ranks_per_token
from meshmoe.trainer.planner.cost.machine import Machine, latency_steps
from meshmoe.trainer.planner.cost.setting import Layer, Part, Setting, StageShape, count_layers
from meshmoe.trainer.planner.cost.traffic import Flow, Overlap, flows_by_rank


class Time(NamedTuple):
    """The seconds of a step, by part. The fields are JSON keys."""

    compute: float
    recompute: float
    traffic: dict[str, float]  # by axis
    hidden: float  # of the traffic, what overlaps computation
    optimizer: float
    bubble: float = 0
    encoder: float = 0  # by which a vision encoder lengthens the step

    @property
    def total(self) -> float:
        exposed = sum(self.traffic.values()) - self.hidden
        return self.compute + self.recompute + exposed + self.optimizer + self.bubble + self.encoder

    def then(self, frozen: "Time") -> "Time":
        """Add the forward passes of a frozen model."""
        return self._replace(
            compute=self.compute + frozen.compute,
            traffic=dict(Counter(self.traffic) + Counter(frozen.traffic)),
            hidden=self.hidden + frozen.hidden,
            bubble=self.bubble + frozen.bubble,
        )


def ranks_on_a_node(line: AxisLayout, machine: Machine) -> int:
    """Count the ranks of an axis's group that share a node. If all do, it needs no network."""
    if machine.nodes == 1 or machine.per_node % (line.size * line.stride) == 0:
        return line.size
    return max(1, min(line.size // 2, machine.per_node // line.stride))


def flow_seconds(part: Part, flow: Flow) -> float:
    """Time a flow on the links that its axis crosses."""
    machine, line = part.workload.machine, part.layout.lines[flow.axis]
    ranks, local, sent = line.size, ranks_on_a_node(line, machine), flow.sent(line.size)
    link = machine.speeds.within[flow.collective]
    transfer = sent / link.bandwidth if local > 1 else 0
    if local < ranks:
        if flow.collective == "send":
            between_nodes = sent
        elif flow.collective == "all_to_all":
            between_nodes = sent * (ranks - local) / (ranks - 1)
        else:  # a ring leaves a node once, and can use the links of all its ranks for that
            between_nodes = sent / local
        link = machine.speeds.across[flow.collective]
        transfer = max(transfer, between_nodes / link.bandwidth)
    latency = latency_steps(flow.collective, ranks) * link.latency
    return transfer + flow.calls * (latency + part.workload.overheads.straggler_seconds)


def _routed_flow_seconds(setting: Setting, flow: Flow) -> float:
    """Time a flow. With a real load, a dispatch lasts until its busiest rank has all its rows."""
    is_dispatch = flow.collective == "all_to_all" and flow.axis in ("expert", "expert_within")
    if is_dispatch and setting.workload.real_load is not None:
        ranks = setting.layout.expert
        every_token = ranks / ranks_per_token(setting.model.moe, ranks)
        flow = flow._replace(size=flow.size * min(rank_imbalance(setting).per_layer, every_token))
    return flow_seconds(setting, flow)


class _Work(NamedTuple):
    """The seconds of a layer, or of a stage's ends: for a micro-batch, and once a step."""

    passes: Passes
    copies: float
    optimizer: float


def _layer_work(setting: Setting, layer: Layer) -> _Work:
    units, passes = setting.units.blocks[layer.kind], compute.layer_passes(setting, layer)
    copies = sum(compute.copy_seconds(setting, u, has_backward=passes.dgrad > 0) for u in units)
    return _Work(passes, copies, sum(compute.optimizer_seconds(setting, u) for u in units))


def _end_work(setting: Setting, stage: StageShape) -> _Work:
    root = setting.root(stage)
    copies = compute.copy_seconds(setting, root, has_backward=True)
    return _Work(
        compute.end_passes(setting, stage), copies, compute.optimizer_seconds(setting, root)
    )


def _sum_of(terms: Iterable[tuple[Sequence[float], int]]) -> Passes:
    rows = ([seconds * times for seconds in passes] for passes, times in terms)
    return Passes(*map(sum, zip(*rows, strict=True)))


def _overlapped(
    setting: Setting, rank: int, traffic: dict[Overlap, float], passes: Passes
) -> float:
    """Return the seconds of traffic that computation hides, on one pipeline rank."""
    if setting.workload.on_cpu:  # within a node, it moves data with the cores that compute
        line = setting.layout.lines["expert"]
        if ranks_on_a_node(line, setting.workload.machine) == line.size:
            return 0
        traffic = defaultdict(float, {"pair": traffic["pair"]})
    count, depth = setting.micro_batches, sum(stage.depth for stage in setting.ranks[rank])
    all_but_one = 1 - 1 / (depth + 1)  # nothing hides the first gather and the last reduction
    # The computation that each kind of traffic can overlap, and the fraction that does.
    covers: dict[Overlap, tuple[float, float]] = {
        "layers": (count * passes.total, all_but_one),
        "one pass": (passes.total, all_but_one),
        "attention": (count * passes.attention, 1 - 1 / (2 * setting.layout.ring)),
        "experts": (count * passes.experts, 1 - 1 / setting.workload.config.ep_plan.num_chunks),
        "recompute": (count * passes.recompute, 1),
    }
    hidden = sum(min(cover, traffic[key]) * fraction for key, (cover, fraction) in covers.items())
    if not traffic["pair"]:
        return hidden
    # Each of a layer's four collectives has one part of the other micro-batch to run under: its
    # experts or the rest, forward or backward. A pair's first collective has none.
    rest, each = passes.total - passes.experts, traffic["pair"] / count / 4
    parts = passes.experts / 3, 2 * passes.experts / 3, rest / 3, 2 * rest / 3
    in_a_pair = sum(min(part, each) for part in parts) * (1 - len(setting.ranks[rank]) / depth / 4)
    return hidden + in_a_pair * schedule.paired_micro_batches(setting.stages, count, rank)


def _bubble(
    setting: Setting, slowest: Passes, exposed: float, layer_work: Callable[[Layer], _Work]
) -> float:
    """`exposed` is a micro-batch's traffic on the slowest rank. Others' is in proportion."""
    plan, count = setting.stages, setting.micro_batches
    if plan.ranks == 1:
        return 0

    def with_traffic(passes: Passes) -> schedule.Seconds:
        half = exposed / 2 * passes.total / slowest.total
        dgrad = passes.dgrad + passes.recompute
        return schedule.Seconds(passes.forward + half, dgrad + half, passes.wgrad)

    @functools.cache
    def stage_seconds(stage: StageShape) -> schedule.Seconds:
        layers = [(layer_work(layer).passes, times) for layer, times in stage.layers]
        return with_traffic(_sum_of([(compute.end_passes(setting, stage), 1), *layers]))

    if not schedule.is_quick_to_simulate(plan, count):
        return schedule.bubble_of_even_stages(plan, count, with_traffic(slowest))
    stages = setting.workload.stages(plan, setting.choice.recompute)
    return schedule.simulated_bubble(plan, count, list(map(stage_seconds, stages)))


def step_time(setting: Setting) -> Time:
    """Time each distinct pipeline rank, and add the pipeline bubble to the slowest."""
    count = setting.micro_batches
    layer_work = functools.cache(functools.partial(_layer_work, setting))
    seconds_of = functools.cache(functools.partial(_routed_flow_seconds, setting))
    ranks: list[tuple[Time, Passes, float]] = []
    for rank, groups in flows_by_rank(setting).items():
        stages = setting.ranks[rank]
        work = [(layer_work(layer), times) for layer, times in count_layers(stages).items()]
        work += [(_end_work(setting, stage), 1) for stage in stages if stage.first or stage.last]
        passes = _sum_of((one.passes, times) for one, times in work)
        copies = sum(one.copies * times for one, times in work)
        optimizer = sum(one.optimizer * times for one, times in work)

        by_axis: dict[str, float] = defaultdict(float)
        by_overlap: dict[Overlap, float] = defaultdict(float)
        in_micro_batches = 0.0
        for flows, times in groups:
            for flow in flows:
                seconds = times * seconds_of(flow)
                by_axis[flow.axis] += seconds
                by_overlap[flow.overlap] += seconds
                if flow.calls >= count:
                    in_micro_batches += seconds
        hidden = _overlapped(setting, rank, by_overlap, passes)
        computing = count * (passes.forward + passes.dgrad + passes.wgrad) + copies
        time = Time(computing, count * passes.recompute, dict(by_axis), hidden, optimizer)
        ranks.append((time, passes, max(0, in_micro_batches - hidden) / count))
    time, passes, exposed = max(ranks, key=lambda one: one[0].total)
    bubble = _bubble(setting, passes, exposed, layer_work)
    time = time._replace(bubble=bubble * setting.workload.overheads.bubble)
    return time if setting.frozen is None else time.then(step_time(setting.frozen))
