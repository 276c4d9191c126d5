"""Lists what a rank sends in a step: on which axis, in which collectives, and during which work.

A block's collectives on the tensor, Ulysses and ring axes come from its trace. Those of FSDP, the
dispatcher, the pipeline, the embedding and the head are formulas.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from meshmoe.trainer.planner.cost.compute import gathers_per_step
from meshmoe.trainer.planner.cost.experts import ExpertLoad
from meshmoe.trainer.planner.cost.machine import Collective, fraction_sent
from meshmoe.trainer.planner.cost.schedule import consecutive_wgrads
from meshmoe.trainer.planner.cost.setting import (
    Block,
    Layer,
    Setting,
    StageShape,
    UnitSize,
    count_layers,
)

# The computation that a GPU can do meanwhile.
Overlap = Literal["nothing", "layers", "one pass", "attention", "experts", "recompute", "pair"]


class Flow(NamedTuple):
    """A step's calls of one collective, with one size, on one axis."""

    axis: str
    collective: Collective
    calls: float
    size: float  # bytes of each call's full buffer
    overlap: Overlap = "nothing"

    def sent(self, ranks: int) -> float:
        return self.calls * self.size * fraction_sent(self.collective, ranks)


def _gather_and_scatter(axis: str, gathers: float, scatters: float, size: float) -> Iterator[Flow]:
    yield Flow(axis, "all_gather", gathers, size)
    yield Flow(axis, "reduce_scatter", scatters, size)


def _unit_flows(
    setting: Setting, unit: UnitSize, *, has_backward: bool = True, skipped_reductions: int = 0
) -> Iterator[Flow]:
    workload, sharding = setting.workload, setting.sharding(unit)
    if not sharding.resident:
        prefix = "expert_" if unit.experts else ""
        keeps = setting.choice.keep_gathered
        overlap: Overlap = "one pass" if keeps else "layers"
        gathers = gathers_per_step(setting, unit, has_backward=has_backward)
        gathered = unit.gathered_bytes(workload.gather_element) * sharding.shards
        yield Flow(f"{prefix}fsdp", "all_gather", gathers, gathered, overlap)

        reductions = 1 if keeps else setting.micro_batches - skipped_reductions
        shard = unit.trainable_shard * workload.reduce_element
        exposed = setting.defers_wgrad or unit.root  # no computation follows these reductions
        overlap = "nothing" if exposed else overlap
        yield Flow(f"{prefix}fsdp", "reduce_scatter", reductions, shard * sharding.shards, overlap)
        all_reduces = reductions if setting.defers_wgrad else 1
        overlap = "nothing" if exposed else "one pass"
        yield Flow(f"{prefix}replicate", "all_reduce", all_reduces, shard, overlap)
    layers = setting.model.num_layers  # they all share one call
    for axis, elements in unit.replicated.items():
        yield Flow(axis, "all_reduce", 1 / layers, elements * workload.reduce_element * layers)
    if unit.muon:
        yield from _muon_flows(setting, unit)


def _muon_flows(setting: Setting, unit: UnitSize) -> Iterator[Flow]:
    layout, elements = setting.layout, sum(size for size, _ in unit.muon)
    if unit.experts:
        size = 2 * elements / layout.expert_fsdp * layout.expert_tensor
        yield Flow("expert_tensor", "all_gather", 2, size)
        return
    # The ranks that shard the matrices orthogonalise one each, in rounds.
    rounds = max(1 / layout.fsdp, layout.pipeline / setting.model.num_layers) * len(unit.muon)
    size = 4 * elements / len(unit.muon)
    yield Flow("fsdp", "all_to_all", 2 * rounds, size)
    yield Flow("tensor", "all_gather", rounds, size * layout.tensor)


def _traced_flows(setting: Setting, block: Block, *, recomputes: bool) -> Iterator[Flow]:
    layout = setting.layout
    # An expert-parallel dispatcher runs the shared experts first, so recompute repeats all of them.
    shared_run_first = layout.expert > 1
    for message in block.trace.messages:
        calls = message.calls
        overlap: Overlap = "nothing"
        if message.collective == "send":
            # The trace has a ring of two, in which a tensor takes one hop, or two to return home.
            # Each further rank adds a hop.
            calls += (layout.ring - 2) * math.ceil(message.calls / 2)
            overlap = "attention"
        if recomputes and (message.recomputed or (message.in_experts and shared_run_first)):
            calls *= 2
        calls *= setting.micro_batches
        size = message.size * block.scale
        yield Flow(message.axis, message.collective, calls, size, overlap)


def _dispatcher_flows(
    setting: Setting, load: ExpertLoad, backwards: int, recomputes: int
) -> Iterator[Flow]:
    """Recompute sends no counts, and stops at the last tensor that the block saves."""
    layout, forwards = setting.layout, setting.micro_batches
    dispatches = forwards + recomputes  # the gradient of a dispatch is a combine, and vice versa
    shared_run_last = setting.model.moe.num_shared_experts and layout.expert == 1
    combines = dispatches if load.trace.output_is_saved or shared_run_last else forwards

    chunks = load.chunks

    def hop(
        axis: str, there: Collective, back: Collective, rows: float, overlap: Overlap
    ) -> Iterator[Flow]:
        """List the flows of rows that go to the experts and back, on one axis."""
        # The combine's gradient is the first to leave, and the recompute runs meanwhile,
        # unless something after the combine has needed that already.
        first: Overlap = (
            "recompute"
            if recomputes and combines == forwards and axis != "expert_within"
            else overlap
        )
        yield Flow(axis, there, chunks * backwards, rows * load.sent_token_bytes, first)
        yield Flow(axis, there, chunks * dispatches, rows * load.sent_token_bytes, overlap)
        # Even where recompute needs no combine, all chunks but the last have started theirs.
        calls = chunks * (combines + backwards) + (chunks - 1) * (dispatches - combines)
        yield Flow(axis, back, calls, rows * load.token_bytes, overlap)
        yield Flow(axis, there, chunks * dispatches, rows * load.routing_bytes, overlap)
        yield Flow(axis, back, chunks * backwards, rows * load.routing_bytes, overlap)

    if layout.expert_tensor > 1:
        for size, gathers, scatters in (
            (load.token_bytes, dispatches + backwards, combines + backwards),
            (load.routing_bytes, dispatches, backwards),
        ):
            yield from _gather_and_scatter("expert_tensor", gathers, scatters, load.tokens * size)
    if layout.expert == 1:
        return
    if setting.spare_slots:
        yield Flow("expert", "all_gather", forwards, 8 * layout.expert**2 * load.experts)
        calls = 2 * (dispatches + backwards if load.trainable else dispatches)  # of two matrices
        yield Flow("expert", "all_to_all", calls, load.lent_bytes / 2, "experts")
    overlap: Overlap = "pair" if setting.overlaps else "experts" if chunks > 1 else "nothing"
    if setting.choice.dispatcher == "allgather":
        yield from hop("expert", "all_gather", "reduce_scatter", load.received, overlap)
        yield Flow("expert", "all_gather", forwards, 8 * layout.expert * (layout.expert + 1))
    elif load.relayed:
        yield from hop("expert_across", "all_to_all", "all_to_all", load.relayed, overlap)
        yield from hop("expert_within", "all_to_all", "all_to_all", load.received, "nothing")
        columns = layout.size("expert_within") + 2
        yield Flow("expert", "all_to_all", forwards, 8 * columns * layout.expert)
    else:
        yield from hop("expert", "all_to_all", "all_to_all", load.received / chunks, overlap)
        yield Flow("expert", "all_to_all", forwards, 16 * chunks * layout.expert)


def _layer_flows(setting: Setting, layer: Layer) -> list[Flow]:
    block = setting.block(layer)
    has_backward = block.trace.has_backward
    recomputes = has_backward and layer.recompute == "full"
    flows = list(_traced_flows(setting, block, recomputes=recomputes))
    for unit in setting.units.blocks[layer.kind]:
        flows += _unit_flows(setting, unit, has_backward=has_backward)
    if block.trace.experts is not None:
        backwards = setting.micro_batches if has_backward else 0
        load = ExpertLoad(setting, layer, block)
        flows += _dispatcher_flows(setting, load, backwards, backwards if recomputes else 0)
    return _without_empty(setting, flows)


def _embedding_flows(setting: Setting) -> Iterator[Flow]:
    """Each tensor rank looks up its part of the vocabulary, in the precision of the weight."""
    in_fp32 = setting.dense.resident and not setting.model.tie_embeddings
    in_fp32 = in_fp32 and setting.units.embedding.masters > 0
    element = 4 if in_fp32 else setting.workload.gather_element
    forwards, size = setting.micro_batches, setting.tokens * setting.model.hidden_size * element
    backwards = forwards if setting.units.embedding.trainable else 0
    if setting.sequence_parallel:
        yield from _gather_and_scatter("tensor", backwards, forwards, size)
    else:
        yield Flow("tensor", "all_reduce", forwards + backwards, size)


def _head_flows(setting: Setting) -> Iterator[Flow]:
    count = setting.micro_batches
    if setting.sequence_parallel:
        yield from _gather_and_scatter("tensor", count, count, setting.gathered_hidden_bytes)
    chunks = math.ceil(setting.tokens / setting.loss_chunk)
    logsumexps = 4 * setting.tokens * setting.layout.tensor / chunks
    yield Flow("tensor", "all_gather", count * chunks, logsumexps)


def _stage_flows(setting: Setting, stage: StageShape, skipped_reductions: int) -> list[Flow]:
    """List what a stage sends outside its layers."""
    flows = [*_unit_flows(setting, setting.root(stage), skipped_reductions=skipped_reductions)]
    sends = setting.micro_batches * stage.remote_neighbours
    flows.append(Flow("pipeline", "send", sends, setting.hidden_bytes))
    mtp_layers = setting.model.mtp.num_layers if stage.last else 0  # each runs both ends again
    for _ in range(stage.first + mtp_layers):
        flows += _embedding_flows(setting)
    for _ in range(stage.last + mtp_layers):
        flows += _head_flows(setting)
    plan = setting.choice.stages
    ends_are_apart = plan.rank_of(0) != plan.rank_of(len(plan.layer_counts) - 1)
    if setting.model.last_stage_embeds and ends_are_apart and (stage.first or stage.last):
        flows.append(Flow("pipeline", "send", 1, setting.units.embedding.stored_bytes))
    return _without_empty(setting, flows)


def _without_empty(setting: Setting, flows: Iterable[Flow]) -> list[Flow]:
    lines = setting.layout.lines
    return [one for one in flows if one.calls and one.size and lines[one.axis].size > 1]


def flows_by_rank(setting: Setting) -> dict[int, list[tuple[list[Flow], int]]]:
    """Return groups of flows for each distinct pipeline rank, with how often it has each group."""
    layer_flows = functools.cache(functools.partial(_layer_flows, setting))
    by_rank = {}
    for rank, stages in setting.ranks.items():
        skipped = consecutive_wgrads(setting.stages, setting.micro_batches, rank)
        groups = [(_stage_flows(setting, *pair), 1) for pair in zip(stages, skipped, strict=True)]
        groups += [(layer_flows(layer), count) for layer, count in count_layers(stages).items()]
        by_rank[rank] = groups
    return by_rank


def sent_bytes(setting: Setting) -> dict[str, float]:
    """Return a step's bytes by kind of collective, for the rank that sends the most."""
    by_rank = []
    for groups in flows_by_rank(setting).values():
        sent: dict[str, float] = defaultdict(float)
        for flows, count in groups:
            for flow in flows:
                sent[flow.collective] += count * flow.sent(setting.layout.size(flow.axis))
        by_rank.append(dict(sent))
    most = max(by_rank, key=lambda sent: sum(sent.values()))
    for collective, size in sent_bytes(setting.frozen).items() if setting.frozen else ():
        most[collective] = most.get(collective, 0) + size
    return most
