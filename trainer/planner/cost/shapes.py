"""The sizes that one rank works with under a choice: its tokens, its weights and its stages."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from meshmoe.models.config import ModelConfig
from meshmoe.models.flops import attention_core_flops
from meshmoe.models.kernels.sizes import CPU_ROW_MULTIPLE
from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.config.plans import FsdpPlanConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.planner.cost.machine import Machine
from meshmoe.trainer.planner.cost.overheads import COSTS
from meshmoe.trainer.planner.search.choice import Choice, Recompute

_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}


class Weights(NamedTuple):
    """Elements of one FSDP unit, as the expert and tensor axes leave it."""

    whole: int = 0
    shard: int = 0  # a rank's, with its padding
    tensors: int = 0
    largest: int = 0
    alike: int = 0  # of the shard, those that all tensor ranks hold
    twinned: int = 0  # and those that ranks with the same key-value head hold


class Layer(NamedTuple):
    sparse: bool
    recompute: str


class Part(NamedTuple):
    """A stage."""

    first: bool
    last: bool
    layers: tuple[tuple[Layer, int], ...]  # runs of layers that are alike, each with its length
    neighbours: int  # on other ranks
    sends_gradients: bool  # the stage before it is on another rank

    @property
    def depth(self) -> int:
        return sum(count for _, count in self.layers)


def count_layers(parts: Iterable[Part]) -> dict[Layer, int]:
    counts: dict[Layer, int] = {}
    for layer, count in (run for part in parts for run in part.layers):
        counts[layer] = counts.get(layer, 0) + count
    return counts


def _unit(shapes: Iterable[tuple[int, int, str]], ranks: int) -> Weights:
    """Each of `shapes` is rows, columns, and who else holds it."""
    sizes = [(rows * cols, -(-rows // ranks) * cols, held) for rows, cols, held in shapes if rows]
    wholes = [whole for whole, _, _ in sizes]
    alike, twinned = (
        sum(s for _, s, held in sizes if held == by) for by in ("tensor", "kv_replicas")
    )
    shard = sum(shard for _, shard, _ in sizes)
    return Weights(sum(wholes), shard, len(sizes), max(wholes, default=0), alike, twinned)


def _attention_weights(model: ModelConfig, layout: Layout) -> list[tuple[int, int, str]]:
    hidden, heads = model.hidden_size, model.num_attention_heads // layout.tensor
    queries = heads * model.head_size
    shapes = [(hidden, heads * model.value_size, "")]
    if rank := model.latent.kv_rank:
        narrow, rotated = model.latent.q_rank or 0, model.rotary_dim
        keys = heads * (model.head_size - rotated + model.value_size)
        whole = (narrow, hidden), (narrow, 1), (rank + rotated, hidden), (rank, 1)
        shapes += (queries, narrow or hidden, ""), (keys, rank, "")
        return shapes + [(*shape, "tensor") for shape in whole]
    keys = model.key_value_heads // layout.size("key_value") * model.head_size
    shapes += (queries, hidden, ""), (keys, hidden, "kv_replicas"), (keys, hidden, "kv_replicas")
    if model.attention_bias != "none":
        shapes += (queries, 1, ""), (keys, 1, "kv_replicas"), (keys, 1, "kv_replicas")
        shapes += [(hidden * (model.attention_bias == "all"), 1, "tensor")]
    if model.qk_norm == "all_heads":
        shapes += (queries, 1, ""), (keys, 1, "kv_replicas")
    return shapes + [(model.head_size, 1, "tensor")] * 2 * (model.qk_norm == "head")


def ranks_reached(model: ModelConfig, ranks: int) -> float:
    """How many of the expert ranks a token goes to, on average, if no expert is favoured."""
    moe, router = model.moe, model.moe.router
    own, choices = moe.num_experts // ranks, moe.top_k
    if router.force_balance:  # a token's experts are neighbours
        starts = range(0, moe.num_experts, math.gcd(choices, moe.num_experts))
        return sum(min(ranks, (n % own + choices - 1) // own + 1) for n in starts) / len(starts)
    group, groups, top = moe.num_experts // router.num_groups, router.num_groups, router.top_groups
    if groups > 1:
        return _reached_in_groups(moe.num_experts, choices, groups, top, router.group_score)(own)
    return ranks * (1 - math.comb(group - own, choices) / math.comb(group, choices))


@functools.cache
def _reached_in_groups(
    experts: int, choices: int, groups: int, top: int, score: str
) -> Callable[[int], float]:
    """Groups are chosen for their best scores, which has no short formula. So it is sampled."""
    import numpy as np

    scores = np.random.default_rng(0).random((4096, groups, experts // groups))
    ranked = np.sort(scores)[..., -2 if score == "top2" else -1 :].sum(-1)
    scores[ranked < np.sort(ranked)[:, -top, None]] = -1
    chosen = np.sort(np.argsort(scores.reshape(len(scores), -1))[:, -choices:])
    return functools.cache(lambda own: 1 + float((np.diff(chosen // own) > 0).sum(1).mean()))


class Shapes:
    """What is the same for every choice, and what many share."""

    def __init__(self, config: RunConfig, machine: Machine, separates_documents: bool) -> None:
        self.config, self.model, self.machine = config, config.model, machine
        self.separates_documents = separates_documents
        plan = config.fsdp_plan
        self.on_cpu = machine.device_type == "cpu"
        self.costs = COSTS[machine.device_type]
        self.holds_state = self.on_cpu or not plan.cpu_offload
        self.element = _BYTES[machine.precision]
        self.gathered = _BYTES.get(plan.param_dtype, self.element)
        self.reduced = _BYTES[plan.reduce_dtype]
        self.plain = plan == FsdpPlanConfig()
        self.splits_stream = config.parallel.sequence_parallel and config.tp_plan.sequence_parallel
        self.sparse = frozenset(self.model.moe_layers)
        length, layers = config.train.seq_length, range(self.model.num_layers)
        self.windowed = sum((self.model.window(n) or length) < length for n in layers) / len(layers)
        self.core_flops = sum(attention_core_flops(self.model, length, n) for n in layers) / len(
            layers
        )
        self.units, self.ranks = functools.cache(self._units), functools.cache(self._ranks)
        self.parts = functools.cache(self._parts)
        self.reached = functools.cache(functools.partial(ranks_reached, self.model))

    @functools.cached_property
    def parameters(self) -> int:
        units, sparse = self.units(Layout()), len(self.sparse)
        layers = (self.model.num_layers - sparse) * units["dense"].whole
        return (
            units["both"].whole + layers + sparse * (units["sparse"].whole + units["experts"].whole)
        )

    @property
    def state_bytes(self) -> int:
        """Of the weights, their gradients and the optimizer, on all devices together."""
        return 4 * self.parameters * (2 + self.states(root=False)) * self.holds_state

    def states(self, root: bool) -> int:
        """The optimizer's tensors for each weight. Muon leaves the root's to AdamW."""
        optimizer = self.config.optimizer
        adam = optimizer.kind == "adamw" or (optimizer.kind == "muon" and root)
        return 2 if adam else bool(optimizer.momentum)

    def _units(self, layout: Layout) -> dict[str, Weights]:
        model, moe, hidden = self.model, self.model.moe, self.model.hidden_size
        assert model.vocab_size is not None
        multiple = model.make_vocab_size_divisible_by
        vocabulary = (-(-model.vocab_size // (multiple * layout.tensor)) * multiple, hidden, "")
        norm = hidden, 1, "tensor"

        def feed_forward(width: int) -> list[tuple[int, int, str]]:
            own = width // layout.tensor
            return [(own, hidden, "")] * (1 + moe.gated) + [(hidden * bool(own), own, "")]

        common = [norm, norm, *_attention_weights(model, layout)]
        gates = [(moe.num_experts, hidden, "tensor"), (moe.shared_expert_gate, hidden, "tensor")]
        experts = moe.num_experts // layout.expert
        matrix = hidden * model.expert_width // layout.expert_tensor
        stacks = (experts, (1 + moe.gated) * matrix, ""), (experts, matrix, "")
        return {
            "dense": _unit(common + feed_forward(model.dense_width), layout.fsdp),
            "sparse": _unit(common + gates + feed_forward(model.shared_width), layout.fsdp),
            "experts": _unit(stacks, layout.expert_fsdp),
            "first": _unit([vocabulary], layout.fsdp),
            "last": _unit([vocabulary, norm], layout.fsdp),
            "both": _unit([vocabulary] * (2 - model.tie_embeddings) + [norm], layout.fsdp),
        }

    def _parts(self, stages: Stages, recompute: Recompute) -> list[Part]:
        parts, spans = [], stages.spans
        for index, span in enumerate(spans):
            runs: list[tuple[Layer, int]] = []
            for n in span.layers:
                chosen = recompute.layers is None or n < recompute.layers
                layer = Layer(n in self.sparse, recompute.kind if chosen else "none")
                count = runs.pop()[1] if runs and runs[-1][0] == layer else 0
                runs.append((layer, count + 1))
            home, beside = stages.rank_of(index), {index - 1, index + 1} - {-1, len(spans)}
            neighbours = sum(stages.rank_of(other) != home for other in beside)
            sends = not span.first and stages.rank_of(index - 1) != home
            parts.append(Part(span.first, span.last, tuple(runs), neighbours, sends))
        return parts

    def _ranks(self, stages: Stages, recompute: Recompute) -> dict[int, tuple[Part, ...]]:
        """The pipeline ranks that differ, with their stages. The first of a kind is fullest."""
        held: list[list[Part]] = [[] for _ in range(stages.ranks)]
        for index, part in enumerate(self.parts(stages, recompute)):
            held[stages.rank_of(index)].append(part)
        ranks = {parts: held.index(list(parts)) for parts in dict.fromkeys(map(tuple, held))}
        return {rank: parts for parts, rank in ranks.items()}


class Setting:
    """One choice. Tokens are those of a micro-batch on one rank."""

    def __init__(self, shapes: Shapes, choice: Choice, layout: Layout) -> None:
        self.shapes, self.choice, self.layout = shapes, choice, layout
        self.model = model = shapes.model
        train, plan = shapes.config.train, shapes.config.fsdp_plan
        sharers = layout.ring * layout.ulysses
        data = layout.stage // (sharers * layout.tensor)
        self.micro_batches = train.global_batch_size // data // choice.micro_batch
        self.tokens = choice.micro_batch * train.seq_length // sharers  # in attention's projections
        self.routed = self.tokens // layout.tensor  # that this rank's router sees
        self.split = bool(shapes.splits_stream) and layout.tensor > 1
        self.stream = self.routed if self.split else self.tokens  # between layers
        self.row = model.hidden_size * shapes.element  # bytes of one token

        self.pooled = self.routed * layout.expert_tensor  # that the dispatcher is given
        self.pairs = self.pooled * model.moe.top_k
        self.arrived: float = self.pooled
        if layout.expert > 1:
            everywhere = choice.dispatcher == "allgather"
            self.arrived *= layout.expert if everywhere else shapes.reached(layout.expert)
            if choice.dispatcher == "megablocks":
                self.arrived = self.pairs

        self.travels = layout.expert > 1 or layout.expert_tensor > 1
        self.chunks = (
            shapes.config.ep_plan.num_chunks
            if choice.dispatcher == "mc2" and layout.expert > 1
            else 1
        )
        self.experts = model.moe.num_experts // layout.expert
        self.width = model.expert_width // layout.expert_tensor
        self.rows: float = self.pairs  # that the experts multiply
        if shapes.on_cpu and shapes.element == 2:  # each expert's are padded
            self.rows += self.experts * self.chunks * CPU_ROW_MULTIPLE / 2

        self.heads = model.num_attention_heads // layout.tensor
        self.groups = max(1, model.key_value_heads // layout.tensor)
        self.repeated = math.lcm(self.groups, layout.ulysses)  # Ulysses gives each rank its keys
        self.head_size = max(model.head_size, model.value_size)

        self.units = shapes.units(layout)
        self.ranks = shapes.ranks(choice.stages, choice.recompute)
        # Each of these is a pair: for the dense weights, and for the experts.
        copies = (
            layout.stage // layout.tensor,
            layout.stage // layout.expert // layout.expert_tensor,
        )
        self.shards = layout.fsdp, layout.expert_fsdp
        self.resident = [shapes.plain and count == 1 for count in copies]
        self.replicas = [count // size for count, size in zip(copies, self.shards, strict=True)]
        wish = plan.reshard_after_forward
        self.reshards = [
            not choice.keep_gathered and (size > 1 or plan.cpu_offload) if wish == "auto" else wish
            for size in self.shards
        ]

    def busiest(self, groups: int) -> float:
        """The most rows that one of so many groups of experts is likely to get, over the mean."""
        moe = self.model.moe
        if moe.router.force_balance or groups == 1:
            return 1
        spread = self.shapes.costs.spread * math.sqrt(groups / moe.num_experts)
        return min(1 + spread * math.sqrt(2 * math.log(groups)), moe.num_experts / moe.top_k)

    def root(self, part: Part) -> Weights:
        if not (part.first or part.last):
            return Weights()
        return self.units["both" if part.first and part.last else "first" if part.first else "last"]

    def layer_units(self, layer: Layer) -> tuple[Weights, Weights]:
        """All but its experts, and those."""
        if layer.sparse:
            return self.units["sparse"], self.units["experts"]
        return self.units["dense"], Weights()
