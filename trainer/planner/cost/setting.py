"""Works out the sizes that one rank has under a layout: its tokens, FSDP units and stages.

A `Workload` holds what all layouts of a run share, and caches what many of them do. A `Setting` is
one layout of that workload, and is what the memory and time models take.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, Protocol

from meshmoe.models.kernels.sizes import loss_chunk
from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.config.plans import FsdpPlanConfig
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.config.teacher import frozen_config, teacher_layer_counts, teacher_layout
from meshmoe.trainer.config.train import OptimizerConfig
from meshmoe.trainer.planner.cost.machine import OVERHEADS, Machine
from meshmoe.trainer.planner.cost.profile import (
    BlockTrace,
    Level,
    ModelProfile,
    Parameter,
    Variant,
)
from meshmoe.trainer.planner.cost.routing import read_load
from meshmoe.trainer.planner.search.choice import Choice, Recompute

_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
_VOCABULARY_MATRIX = "vocabulary", "hidden"


class UnitSize(NamedTuple):
    """The elements of one FSDP unit, after the tensor and expert axes have split its parameters."""

    experts: bool  # it is sharded on the expert mesh
    root: bool
    unsharded: int
    shard: int  # on one rank, with FSDP's padding
    trainable: int
    trainable_shard: int
    optimizer_bytes: float  # of the shard's optimizer state
    tensors: int
    replicated: dict[str, int]  # of the trainable shard, what each axis all-reduces
    muon: list[tuple[int, int]]  # for each matrix that Muon updates: its elements and shorter side
    stored_bytes: float  # of the shard
    masters: int  # of the shard, the elements that are stored in fp32
    packed: int  # of the shard, those in NF4
    packed_bytes: float

    def gathered_bytes(self, element: int) -> float:
        """Return the bytes that a rank adds to FSDP's all-gather, at `element` for a float."""
        return (self.shard - self.packed) * element + self.packed_bytes

    @staticmethod
    def of(
        parameters: list[Parameter],
        layout: Layout,
        optimizer: OptimizerConfig,
        *,
        experts: bool = False,
        root: bool = False,
    ) -> "UnitSize":
        ranks = layout.expert_fsdp if experts else layout.fsdp
        unsharded = shard = trainable = trainable_shard = 0
        states, master = 0.0, _BYTES[optimizer.master_dtype]
        replicated, muon, by_element = Counter[str](), [], Counter[float]()
        for parameter in parameters:
            rows, *others = parameter.local_shape(layout)
            columns = math.prod(others)
            local = -(-rows // ranks) * columns
            unsharded += rows * columns
            shard += local
            by_element[master if parameter.trainable else parameter.element_bytes] += local
            if parameter.trainable:
                trainable += rows * columns
                trainable_shard += local
                optimizer.require_whole_blocks("a matrix", parameter.shape, (rows, *others)[-1])
                element = optimizer.state_element_bytes(parameter.shape)
                states += local * parameter.optimizer_states * element
                replicated[parameter.replicated_over] += local
                if parameter.uses_muon:
                    muon.append((rows * columns, min(parameter.shape[-2:])))
        sizes = unsharded, shard, trainable, trainable_shard, states, len(parameters)
        packed = {size: count for size, count in by_element.items() if size not in (2, 4)}
        stored, packed_bytes = (sum(map(math.prod, one.items())) for one in (by_element, packed))
        storage = stored, by_element[4], sum(packed.values()), packed_bytes
        return UnitSize(experts, root, *sizes, replicated, muon, *storage)


class Units(NamedTuple):
    """The FSDP units of a model under one layout."""

    blocks: list[tuple[UnitSize, UnitSize]]  # by kind: all but the routed experts, and those
    roots: dict[tuple[bool, bool], UnitSize]  # by whether the stage is first, and whether last
    embedding: UnitSize  # within a root, as is the head's matrix
    head: UnitSize


class Sharding(NamedTuple):
    """How FSDP treats the dense parameters, or the routed experts."""

    shards: int
    replicas: int
    resident: bool  # they are outside FSDP, as no other rank has a copy
    reshards: bool  # they are freed between the forward and the backward pass
    reuses: bool = False  # their bf16 copy lasts, and is half of the master


class Layer(NamedTuple):
    kind: int  # an index into the model's kinds of block
    recompute: str
    input_requires_grad: bool


class StageShape(NamedTuple):
    """What a pipeline stage holds. Without a pipeline, the model is one stage."""

    first: bool
    last: bool
    layers: tuple[tuple[Layer, int], ...]  # runs of equal layers, each with its length
    remote_neighbours: int  # adjacent stages on other ranks
    sends_gradients: bool  # the stage before it is on another rank

    @property
    def depth(self) -> int:
        return sum(count for _, count in self.layers)


def count_layers(stages: Iterable[StageShape]) -> dict[Layer, int]:
    counts: dict[Layer, int] = {}
    for stage in stages:
        for layer, count in stage.layers:
            counts[layer] = counts.get(layer, 0) + count
    return counts


class Block(NamedTuple):
    """A block's trace, with the factor that scales it to one rank's tokens of a micro-batch."""

    trace: BlockTrace
    scale: float

    def size(self, level: Level) -> float:
        return level.variable * self.scale + level.fixed


class Workload:
    """A run's config, model and machine: what is the same for every layout."""

    def __init__(self, config: RunConfig, machine: Machine, profile: ModelProfile) -> None:
        self.config, self.machine, self.profile = config, machine, profile
        plan = config.fsdp_plan
        self.on_cpu = machine.device_type == "cpu"
        self.overheads = OVERHEADS[machine.device_type]
        self.offloaded = plan.cpu_offload and not self.on_cpu
        self.default_fsdp_plan = plan == FsdpPlanConfig()
        # The bytes of an element: in computation, in FSDP's all-gather and in its reduce-scatter.
        self.element = _BYTES[machine.precision]
        self.gather_element = _BYTES.get(plan.param_dtype, self.element)
        self.reduce_element = _BYTES[plan.reduce_dtype]
        self.master_element = _BYTES[config.optimizer.master_dtype]  # and of a gradient's shard
        self.low_precision = self.element == 2
        self.reuses = config.optimizer.reuse_fp32_param and machine.precision == "bf16"
        self.fp8 = config.model.fc_type == "fp8"
        self.offloaded_state = 0 if self.on_cpu else config.optimizer.cpu_offload
        self.real_load = None
        if config.ep_plan.load_from:
            self.real_load = read_load(config.ep_plan.load_from, config.model.moe.num_experts)
        self.units = functools.cache(self._units)
        self.stages = functools.cache(self._stages)
        self.distinct_ranks = functools.cache(self._distinct_ranks)
        self.frozen: Workload | None = None  # that of DPO's reference, or of the teacher
        if profile.frozen is not None:
            frozen = frozen_config(config, profile.teacher.model if profile.teacher else None)
            assert frozen is not None
            self.frozen = Workload(frozen, machine, profile.frozen)

    @property
    def _unsharded_units(self) -> list[UnitSize]:
        units, kinds = self.units(Layout()), self.profile.parameters(1).layer_kinds
        return [units.roots[True, True], *(unit for kind in kinds for unit in units.blocks[kind])]

    @property
    def optimizer_bytes(self) -> float:
        """The optimizer state of the entire model."""
        return sum(one.optimizer_bytes for one in self._unsharded_units)

    @property
    def state_bytes(self) -> int:
        """The weights, gradients and optimizer state on all devices together."""
        if self.offloaded:
            return 0
        every = self._unsharded_units
        gradients = self.master_element * sum(one.trainable_shard for one in every)
        states = (1 - self.offloaded_state) * self.optimizer_bytes
        return round(sum(one.stored_bytes for one in every) + gradients + states)

    def _units(self, layout: Layout) -> Units:
        model = self.profile.parameters(layout.tensor)
        size_of = functools.partial(UnitSize.of, layout=layout, optimizer=self.config.optimizer)
        blocks = [
            (
                size_of([one for one in block if not one.in_expert_unit]),
                size_of([one for one in block if one.in_expert_unit], experts=True),
            )
            for block in model.blocks
        ]
        ends = {
            (True, True): model.both,
            (True, False): model.first,
            (False, True): model.last,
            (False, False): [],
        }
        roots = {place: size_of(part, root=True) for place, part in ends.items()}
        # With MTP, the last stage has an embedding as well as the head, which comes after it.
        embedding, head = (
            size_of([one for one in part if one.axes == _VOCABULARY_MATRIX][-1:])
            for part in (model.first, model.last)
        )
        return Units(blocks, roots, embedding, head)

    def _layers(self, recompute: Recompute, *, pipelined: bool) -> list[Layer]:
        model, layers = self.profile.parameters(1), []
        # Autograd skips frozen layers at the bottom, unless the trainer has to forbid that.
        requires_grad = pipelined or self.config.recompute_plan.use_reentrant
        requires_grad = requires_grad and self.profile.trains
        requires_grad = requires_grad or any(one.trainable for one in model.first)
        if self.profile.images is not None and self.config.model.vision:
            requires_grad = requires_grad or self.profile.encoder(1).is_trained
        for index, kind in enumerate(model.layer_kinds):
            chosen = recompute.layers is None or index < recompute.layers
            layers.append(Layer(kind, recompute.kind if chosen else "none", requires_grad))
            requires_grad = requires_grad or any(one.trainable for one in model.blocks[kind])
        return layers

    def _stages(self, plan: Stages, recompute: Recompute) -> list[StageShape]:
        layers, spans = self._layers(recompute, pipelined=plan.ranks > 1), plan.spans
        stages = []
        for index, span in enumerate(spans):
            groups = itertools.groupby(layers[n] for n in self.config.model.layers_in(span))
            runs = tuple((layer, len(list(run))) for layer, run in groups)
            rank, adjacent = plan.rank_of(index), {index - 1, index + 1} - {-1, len(spans)}
            remote = sum(plan.rank_of(other) != rank for other in adjacent)
            sends = not span.first and plan.rank_of(index - 1) != rank
            stages.append(StageShape(span.first, span.last, runs, remote, sends))
        return stages

    def _distinct_ranks(
        self, plan: Stages, recompute: Recompute
    ) -> dict[int, tuple[StageShape, ...]]:
        """Return the pipeline ranks that differ, with their stages.

        Of ranks with equal stages, the first has the most micro-batches in flight.
        """
        held: list[list[StageShape]] = [[] for _ in range(plan.ranks)]
        for index, stage in enumerate(self.stages(plan, recompute)):
            held[plan.rank_of(index)].append(stage)
        return {held.index(list(stages)): stages for stages in dict.fromkeys(map(tuple, held))}


class Part(Protocol):
    """The decoder or the vision encoder, in its layout."""

    workload: Workload
    layout: Layout

    def sharding(self, unit: UnitSize) -> Sharding: ...


class Setting:
    """One layout of a workload. Counts of tokens are for one micro-batch on one rank."""

    def __init__(self, workload: Workload, choice: Choice, layout: Layout) -> None:
        self.workload, self.choice, self.layout = workload, choice, layout
        config = workload.config
        self.model = config.model
        context = layout.ring * layout.ulysses
        data = layout.stage // (context * layout.tensor)
        self.micro_batches = config.train.global_batch_size // data // choice.micro_batch
        self.tokens = choice.micro_batch * config.train.seq_length // context
        self.sequence_parallel = bool(
            layout.tensor > 1
            and config.parallel.sequence_parallel
            and config.tp_plan.sequence_parallel
        )
        # The hidden states of all of those tokens, and as they pass from layer to layer.
        self.token_bytes = self.model.hidden_size * workload.element
        self.gathered_hidden_bytes = self.hidden_bytes = self.tokens * self.token_bytes
        if self.sequence_parallel:
            self.hidden_bytes //= layout.tensor
        self.overlaps = choice.overlap and layout.expert > 1
        self.stages = choice.stages.overlapping() if self.overlaps else choice.stages
        self.spare_slots = choice.redundant_experts if layout.expert > 1 else 0
        self.defers_wgrad = choice.stages.splits_backward and workload.profile.trains
        self.units = workload.units(layout)
        self.ranks = workload.distinct_ranks(choice.stages, choice.recompute)
        expert_copies = layout.stage // (layout.expert * layout.expert_tensor)
        self.dense = self._sharding(layout.fsdp, layout.stage // layout.tensor)
        self.experts = self._sharding(layout.expert_fsdp, expert_copies)

    def _sharding(self, shards: int, copies: int) -> Sharding:
        plan = self.workload.config.fsdp_plan
        reshards = plan.reshard_after_forward
        if reshards == "auto":
            reshards = not self.choice.keep_gathered and (shards > 1 or plan.cpu_offload)
        resident = self.workload.default_fsdp_plan and copies == 1
        lasts = resident or (self.choice.keep_gathered and not plan.cpu_offload)
        return Sharding(
            shards, copies // shards, resident, reshards, lasts and self.workload.reuses
        )

    @property
    def reuses_master(self) -> bool:
        """Whether `optimizer.reuse_fp32_param` is set and saves anything in this layout."""
        return self.dense.reuses or (self.experts.reuses and bool(self.model.moe_layers))

    @functools.cached_property
    def frozen(self) -> "Setting | None":
        """The same layout for the objective's frozen model, if it has one."""
        if (workload := self.workload.frozen) is None:
            return None
        choice, layout = (
            self.choice._replace(overlap=False, recompute=Recompute("none")),
            self.layout,
        )
        if self.workload.profile.teacher is not None:
            teacher = workload.config.model
            counts = teacher_layer_counts(teacher, len(choice.stages.layer_counts))
            stages = replace(choice.stages, layer_counts=counts)
            choice = choice._replace(stages=stages, keep_gathered=False)
            layout = teacher_layout(layout, teacher)
        return Setting(workload, choice, layout)

    def sharding(self, unit: UnitSize) -> Sharding:
        return self.experts if unit.experts else self.dense

    def root(self, stage: StageShape) -> UnitSize:
        return self.units.roots[stage.first, stage.last]

    @property
    def recomputes_logits(self) -> bool:
        """Whether the head makes its gradients in the backward pass, not along with the loss."""
        if self.workload.config.objective.kind == "dpo":
            return True
        return self.choice.stages.schedule == "gpipe" or self.workload.machine.precision == "fp16"

    @property
    def loss_chunk(self) -> int:
        """The tokens whose logits the head holds at once."""
        lean = self.workload.config.objective.kind != "lm" or not self.units.head.trainable
        return loss_chunk(on_cpu=self.workload.on_cpu, lean=lean)

    def block(self, layer: Layer, *, selective: bool = False) -> Block:
        """Return the trace of a layer under this layout, which may have to be made first."""
        return self._block(layer, self.layout.ulysses, min(self.layout.ring, 2), selective)

    def block_with_deferred_wgrad(self, layer: Layer) -> Block:
        """Return a trace that shows what a deferred wgrad keeps: matmuls' inputs and gradients.

        For each token, those are the same with context parallelism and with selective recompute.
        """
        return self._block(layer, 1, 1, False, True)

    def _block(self, layer: Layer, ulysses: int, ring: int, *flags: bool) -> Block:
        profile = self.workload.profile
        example = profile.parameters(1).layer_kinds.index(layer.kind)
        sizes = self.layout.tensor, ulysses, ring
        trace = profile.block(Variant(example, layer.input_requires_grad, *sizes, *flags))
        return Block(trace, self.tokens / trace.tokens)
