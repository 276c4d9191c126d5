"""What a rank sends in a step: on which axis, in which collectives, and beside what other work."""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from meshmoe.models.kernels.sizes import loss_chunk
from meshmoe.trainer.planner.cost.machine import Collective
from meshmoe.trainer.planner.cost.order import in_a_row
from meshmoe.trainer.planner.cost.shapes import Layer, Part, Setting, Weights, count_layers

# The computation that goes on while it travels, on a GPU.
Beside = Literal["nothing", "layers", "one pass", "attention", "experts"]


class Flow(NamedTuple):
    axis: str
    collective: Collective
    calls: float
    size: float  # of each call's whole buffer
    beside: Beside = "nothing"

    def sent(self, ranks: int) -> float:
        if self.collective == "send":
            return self.calls * self.size
        return self.calls * self.size * (1 - 1 / ranks) * (1 + (self.collective == "all_reduce"))


def _there_and_back(axis: str, gathers: float, scatters: float, size: float) -> Iterator[Flow]:
    yield Flow(axis, "all_gather", gathers, size)
    yield Flow(axis, "reduce_scatter", scatters, size)


def _of_a_unit(
    setting: Setting, weights: Weights, *, experts: bool, root: bool, spared: int = 0
) -> Iterator[Flow]:
    """`spared` are the reductions that find it with no new gradient."""
    shapes, keeps, count = setting.shapes, setting.choice.keep_gathered, setting.micro_batches
    if not weights.whole:
        return
    if not setting.resident[experts]:
        prefix, whole = "expert_" * experts, weights.shard * setting.shards[experts]
        passes = 1 if keeps else count
        gathers = passes * (1 + (setting.reshards[experts] and not root))
        beside: Beside = "one pass" if keeps else "layers"
        passes -= spared * (not keeps)
        postponed = setting.choice.stages.splits_backward
        after: Beside = "nothing" if postponed or root else beside
        yield Flow(f"{prefix}fsdp", "all_gather", gathers, whole * shapes.gathered, beside)
        yield Flow(f"{prefix}fsdp", "reduce_scatter", passes, whole * shapes.reduced, after)
        meetings, size = passes if postponed else 1, weights.shard * shapes.reduced
        after = "nothing" if postponed or root else "one pass"
        yield Flow(f"{prefix}replicate", "all_reduce", meetings, size, after)
    share = 1 / setting.model.num_layers  # of one call for them all
    yield Flow("tensor", "all_reduce", share, weights.alike * shapes.reduced / share)
    yield Flow("kv_replicas", "all_reduce", share, weights.twinned * shapes.reduced / share)
    if shapes.config.optimizer.kind == "muon" and not root:
        yield from _for_muon(setting, weights, experts=experts)


def _for_muon(setting: Setting, weights: Weights, *, experts: bool) -> Iterator[Flow]:
    layout = setting.layout
    if experts:
        yield Flow("expert_tensor", "all_gather", 2, 2 * weights.shard * layout.expert_tensor)
        return
    # The ranks that share matrices take one each, in rounds.
    turns = max(1 / layout.fsdp, layout.pipeline / setting.model.num_layers)
    calls, size = turns * weights.tensors / 2, 8 * weights.whole / weights.tensors
    yield Flow("fsdp", "all_to_all", 2 * calls, size)
    yield Flow("tensor", "all_gather", calls, size * layout.tensor)


def _of_attention(setting: Setting, forwards: int, backwards: int) -> Iterator[Flow]:
    element, layout, passes = setting.shapes.element, setting.layout, forwards + backwards
    head = setting.tokens * setting.head_size
    yield Flow(
        "ulysses", "all_to_all", passes, (setting.heads + 2 * setting.repeated) * head * element
    )
    yield Flow("ulysses", "all_to_all", passes, setting.heads * head * element)
    block = 2 * setting.repeated * head
    yield Flow("ring", "send", passes * (layout.ring - 1), block * element, "attention")
    yield Flow("ring", "send", backwards * layout.ring, block * 4, "attention")
    if setting.model.qk_norm == "all_heads":
        yield Flow("tensor", "all_reduce", 2 * passes, 4 * setting.tokens)


def _round_a_cut_module(setting: Setting, ins: int, outs: int, backwards: int) -> Iterator[Flow]:
    size = setting.tokens * setting.row
    if setting.split:
        yield from _there_and_back("tensor", ins + backwards, outs + backwards, size)
    else:
        yield Flow("tensor", "all_reduce", outs + backwards, size)


def _of_experts(setting: Setting, forwards: int, backwards: int) -> Iterator[Flow]:
    """A second forward pass stops at the last tensor that it saves, and sends no counts."""
    moe, layout, dispatcher = setting.model.moe, setting.layout, setting.choice.dispatcher
    again, passes, shared = forwards - backwards, forwards + backwards, bool(moe.num_shared_experts)
    choices, stream = 8 * moe.top_k, setting.tokens * setting.row
    to_the_end = again * (shared and layout.expert_tensor > 1)
    returns = 2 * backwards + to_the_end
    yield from _there_and_back("expert_tensor", passes, returns, setting.pooled * setting.row)
    yield from _there_and_back("expert_tensor", forwards, backwards, setting.pooled * choices)
    if shared:
        scatters = backwards + (backwards if layout.expert == 1 < layout.world_size else forwards)
        scatters = 2 * backwards if layout.expert_tensor > 1 else scatters
        yield from _there_and_back("tensor", passes, scatters, stream)
    if not setting.split:
        yield from _there_and_back("tensor", backwards, backwards, stream)
    chunks, rows = setting.chunks, setting.arrived / setting.chunks
    if dispatcher == "allgather":
        yield from _there_and_back("expert", passes, returns, rows * setting.row)
        yield from _there_and_back("expert", forwards, backwards, rows * choices)
        yield Flow("expert", "all_gather", backwards, 8 * layout.expert * (layout.expert + 1))
    else:
        returns = chunks * returns + (again - to_the_end) * (chunks - 1)
        beside: Beside = "experts" if chunks > 1 else "nothing"
        yield Flow("expert", "all_to_all", chunks * passes + returns, rows * setting.row, beside)
        yield Flow("expert", "all_to_all", chunks * passes, rows * choices, beside)
        yield Flow("expert", "all_to_all", backwards, 16 * chunks * layout.expert)
    yield Flow(
        "sequence", "all_reduce", backwards, 8 * moe.num_experts * setting.choice.micro_batch
    )


def _layer_flows(setting: Setting, layer: Layer) -> list[Flow]:
    backwards = setting.micro_batches
    forwards = backwards * (1 + (layer.recompute == "full"))
    dense, experts = setting.layer_units(layer)
    flows = [
        *_of_a_unit(setting, dense, experts=False, root=False),
        *_of_a_unit(setting, experts, experts=True, root=False),
        *_of_attention(setting, forwards, backwards),
        *_round_a_cut_module(setting, forwards, forwards, backwards),
    ]
    if layer.sparse:
        flows += _of_experts(setting, forwards, backwards)
    else:
        flows += _round_a_cut_module(setting, forwards, backwards, backwards)
    return _moving(setting, flows)


def _end_flows(setting: Setting, part: Part, spared: int) -> list[Flow]:
    """A stage's, besides its layers'."""
    count, size = setting.micro_batches, setting.tokens * setting.row
    flows = [*_of_a_unit(setting, setting.root(part), experts=False, root=True, spared=spared)]
    flows.append(Flow("pipeline", "send", count * part.neighbours, setting.stream * setting.row))
    if part.first:  # the rows that are looked up are as wide as the weight
        wide = (
            4
            if setting.resident[False] and not setting.model.tie_embeddings
            else setting.shapes.gathered
        )
        wider = wide / setting.shapes.element
        flows += (
            one._replace(size=size * wider)
            for one in _round_a_cut_module(setting, 0, count, count * (not setting.split))
        )
        flows.append(Flow("tensor", "all_gather", count * setting.split, size * wider))
    if part.last:
        flows += _there_and_back("tensor", *[count * setting.split] * 2, size)  # type: ignore[call-arg]
        chunks = -(-setting.tokens // loss_chunk(on_cpu=setting.shapes.on_cpu))
        sums = 4 * setting.tokens * setting.layout.tensor / chunks
        flows.append(Flow("tensor", "all_gather", count * chunks, sums))
    stages = setting.choice.stages
    apart = stages.rank_of(0) != stages.rank_of(len(stages.layer_counts) - 1)
    if setting.model.tie_embeddings and apart and (part.first or part.last):
        flows.append(Flow("pipeline", "send", 1, 4 * setting.units["first"].shard))
    return _moving(setting, flows)


def _moving(setting: Setting, flows: list[Flow]) -> list[Flow]:
    lines = setting.layout.lines
    return [one for one in flows if lines[one.axis].size > 1 and one.calls and one.size]


def flows_by_rank(setting: Setting) -> dict[int, list[tuple[list[Flow], int]]]:
    """For each pipeline rank that differs: groups of flows, and how many of each it has."""
    of_layer = functools.cache(functools.partial(_layer_flows, setting))
    stages, by_rank = setting.choice.stages, {}
    for rank, parts in setting.ranks.items():
        ends = zip(parts, in_a_row(stages, setting.micro_batches, rank), strict=True)
        layers = count_layers(parts).items()
        by_rank[rank] = [(_end_flows(setting, part, times), 1) for part, times in ends]
        by_rank[rank] += [(of_layer(layer), count) for layer, count in layers]
    return by_rank


def sent_bytes(setting: Setting) -> dict[str, float]:
    """By kind of collective, from the rank that sends most."""
    by_rank = []
    for groups in flows_by_rank(setting).values():
        sent: dict[str, float] = {}
        for flows, count in groups:
            for flow in flows:
                more = count * flow.sent(setting.layout.size(flow.axis))
                sent[flow.collective] = sent.get(flow.collective, 0) + more
        by_rank.append(sent)
    return max(by_rank, key=lambda sent: sum(sent.values()))
