"""Sizes and times one vision encoder under one layout, on its busiest rank.

The ViT is the same in every family, so these are formulas and not traces. Time is for an average
step. Memory is a bound: it allows for a step with more images, and for the corpus's largest one.
"""

import functools
import math
from collections import Counter
from typing import NamedTuple

from meshmoe.models.config.vision import CHANNELS
from meshmoe.models.flops import encoder_flops_factor, image_flops
from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.config.vision_plan import MICRO_BATCH_PATCHES, VisionPlanConfig
from meshmoe.trainer.planner.cost import compute
from meshmoe.trainer.planner.cost.machine import Collective
from meshmoe.trainer.planner.cost.memory.buffers import Bytes, UnitBytes
from meshmoe.trainer.planner.cost.profile import ImageLoad
from meshmoe.trainer.planner.cost.setting import Sharding, UnitSize, Workload
from meshmoe.trainer.planner.cost.timing import flow_seconds
from meshmoe.trainer.planner.cost.traffic import Flow

_HEADROOM = 0.25  # by which a rank's patches may exceed the most that the sampled steps gave one
_LAYER_OPERATIONS, _END_OPERATIONS = 60, 80  # in a forward pass
_ALLOCATED = 1.6  # the bytes that a forward pass allocates, for each that it saves
_COORDINATE_BYTES = 24  # of a patch


class Cost(NamedTuple):
    """What a phase of the encoder's step takes."""

    seconds: float = 0
    flows: tuple[Flow, ...] = ()


def with_headroom(patches: int, largest: int) -> int:
    """Bound a rank's patches in any step, given the most in a sampled step."""
    return patches + max(largest, math.ceil(_HEADROOM * patches))


def encoder_flops(workload: Workload) -> float:
    """Count the encoder's FLOPs in an average step, as MFU does."""
    if (images := workload.profile.images) is None:
        return 0
    config, layers = workload.config, workload.profile.encoder(1).backward_layers
    return images.flops * encoder_flops_factor(config.model, layers, wgrads=not config.lora)


class Encoder:
    """The encoder of a workload's model, in a layout. Counts of patches are a data rank's."""

    def __init__(self, workload: Workload, plan: VisionPlanConfig, layout: Layout) -> None:
        self.workload, self.plan, self.layout = workload, plan, layout
        self._model, self._vision = workload.config.model, workload.config.model.vision
        parameters, images = workload.profile.encoder(layout.tensor), workload.profile.images
        self._unit = UnitSize.of(parameters.parameters, layout, workload.config.optimizer)
        self._backward_layers = parameters.backward_layers
        self.is_trained = self._unit.trainable > 0
        self.load = images.busiest(layout.size("data")) if images else ImageLoad()
        largest, size = images.largest if images else 0, plan.micro_batch_size
        self.most_patches = with_headroom(self.load.most_patches, largest)  # in a step
        self._pass_limit = MICRO_BATCH_PATCHES * layout.size("sequence")
        self.pass_patches = min(
            size * largest if size else max(self._pass_limit, largest), self.most_patches
        )
        self.token_bytes = self._vision.levels * self._model.hidden_size * workload.element
        self._bytes = UnitBytes(self, self._unit)
        self.state = self._bytes.state
        self.forward = functools.cache(self._forward)
        self.backward = functools.cache(self._backward)

    def sharding(self, unit: UnitSize) -> Sharding:
        plan, layout = self.workload.config.fsdp_plan, self.layout
        copies = layout.stage // layout.tensor
        is_plain = (plan.param_dtype, plan.reduce_dtype, plan.cpu_offload) == (
            "auto",
            "fp32",
            False,
        )
        return Sharding(layout.fsdp, copies // layout.fsdp, is_plain and copies == 1, False)

    @property
    def gathered_bytes(self) -> float:
        return self._bytes.unsharded

    @functools.cached_property
    def patch_bytes(self) -> float:
        """What a rank saves for the backward pass, for each of its data rank's patches."""
        vision, layout = self._vision, self.layout
        hidden, width = vision.hidden_size, vision.ffn_hidden_size
        # Attention's output is saved twice: by its kernel, and as o_proj's input.
        layer = 4 * hidden + (5 * hidden + 2 * width) / layout.tensor
        ends = vision.saved_values_in(0)
        # A layer's fp32 statistics are those of its norms, and attention's logsumexp.
        statistics = 4 * (4 + vision.num_attention_heads / layout.tensor) * self._backward_layers
        saved = (self._backward_layers * layer + ends) * self.workload.element + statistics
        return saved / layout.ulysses if self.is_trained else 0

    @functools.cached_property
    def inputs_and_outputs(self) -> float:
        """The bytes of this step's pixels and the next one's, and of this step's features."""
        vision = self._vision
        pixels = 2 * (CHANNELS * vision.patch_size**2 + _COORDINATE_BYTES)
        patch = pixels + self.token_bytes / vision.patches_per_token
        return self.most_patches * patch / self.layout.ulysses

    @functools.cached_property
    def running(self) -> Bytes:
        """What its passes add at their peak, besides the saved activations."""
        vision, unit, layout = self._vision, self._bytes, self.layout
        hidden = vision.hidden_size
        layer = 3 * hidden + max(2 * vision.ffn_hidden_size, 8 * hidden) / layout.tensor
        embedding = 3 * vision.patch_values + vision.num_position_embeddings
        features = 2 * self.token_bytes / vision.patches_per_token
        patch = max(layer, embedding) * self.workload.element + features
        # FSDP's buffers hold one unit at a time, and a merger may be as large as a few layers.
        one_unit = min(1, 4 / vision.num_layers)
        gradients = unit.gradient_shard + unit.reduce_input
        return Bytes(
            gathered=unit.unsharded + one_unit * unit.gather_buffer,
            gradients=gradients + one_unit * max(unit.gradient, unit.reduce_input),
            activations=self.pass_patches * patch / layout.ulysses,
        )

    def passes(self, waves: int) -> float:
        """Count the micro-batches of a step whose images come in so many waves."""
        load, size = self.load, self.plan.micro_batch_size
        full = math.ceil(load.images / size if size else load.patches / self._pass_limit)
        return min(load.images, max(full, waves))

    def _flops(self, layers: int) -> tuple[float, float]:
        """Return a rank's forward FLOPs in matmuls and in attention, in the last few layers."""
        vision, ranks = self._vision, self.layout.size("sequence")
        hidden, skipped = vision.hidden_size, vision.num_layers - layers
        per_patch = image_flops(self._model, 1) - 4 * hidden * vision.num_layers
        per_patch -= 2 * skipped * hidden * (4 * hidden + 2 * vision.ffn_hidden_size)
        return per_patch * self.load.patches / ranks, 4 * hidden * layers * self.load.pairs / ranks

    def _pass(self, waves: int, layers: int, *, backward: bool) -> Cost:
        workload, layout, vision, unit = self.workload, self.layout, self._vision, self._unit
        overheads, passes, hidden = workload.overheads, self.passes(waves), vision.hidden_size
        matmul, attention = self._flops(layers)
        rows = self.load.patches / layout.ulysses * workload.element
        layer = 4 * hidden + (4 * hidden + 2 * vision.ffn_hidden_size) / layout.tensor
        memory = overheads.allocated * _ALLOCATED * rows * (layers * layer + vision.patch_values)
        weights = overheads.weights * workload.element * passes
        operations = overheads.traced_operation * (_LAYER_OPERATIONS * layers + _END_OPERATIONS)
        if backward:
            matmul *= 1 + min(
                1, unit.trainable / unit.unsharded * vision.num_layers / (layers or 1)
            )
            attention *= compute.ATTENTION_BACKWARD
            memory, operations = 1.5 * memory + 2 * weights * unit.trainable, 4 / 3 * operations
        memory += weights * unit.unsharded
        seconds = compute.work_seconds(self, matmul, attention, memory, passes * operations)
        size, calls = rows * hidden / (passes or 1), 2 * layers * passes
        return self._with_flows(
            seconds,
            Flow("tensor", "all_reduce", calls, size),
            Flow("ulysses", "all_to_all", calls, 2 * size / layout.tensor),  # QKV, and the output
        )

    def _forward(self, waves: int) -> Cost:
        return self._pass(waves, self._vision.num_layers, backward=False)

    def _backward(self, waves: int) -> Cost:
        if not self.is_trained:
            return Cost()
        return self._pass(waves, self._backward_layers, backward=True)

    @functools.cached_property
    def gather(self) -> Cost:
        """One all-gather of all the weights, with FSDP's copies."""
        if not (self._bytes.in_fsdp and self.load.images):
            return Cost()
        size = self.gathered_bytes
        return self._fsdp(2 * size + 2 * self._unit.stored_bytes, ("fsdp", "all_gather", size))

    @functools.cached_property
    def reduce(self) -> Cost:
        """The reduction of the gradients, and the optimizer's update."""
        unit, cost = self._unit, Cost()
        if self._bytes.in_fsdp and self.is_trained:
            size = self._bytes.reduce_input
            cost = self._fsdp(
                2 * size + 16 * unit.trainable_shard,
                ("fsdp", "reduce_scatter", size),
                ("replicate", "all_reduce", size / self.layout.fsdp),
            )
        return cost._replace(seconds=cost.seconds + compute.optimizer_seconds(self, unit))

    def _fsdp(self, copied: float, *collectives: tuple[str, Collective, float]) -> Cost:
        units = self._vision.num_layers + 1
        calls = (2 * units + self._unit.tensors) * self.workload.overheads.parameter / 3
        flows = (Flow(axis, kind, units, size / units) for axis, kind, size in collectives)
        return self._with_flows(compute.work_seconds(self, memory=copied, operations=calls), *flows)

    def _with_flows(self, seconds: float, *flows: Flow) -> Cost:
        flows = tuple(one for one in flows if one.calls and self.layout.size(one.axis) > 1)
        return Cost(seconds + sum(flow_seconds(self, flow) for flow in flows), flows)

    def sent_bytes(self, cost: Cost, times: float) -> Counter[str]:
        """Return what a rank sends in a phase that runs so many times, by kind of collective."""
        sent = Counter[str]()
        for flow in cost.flows:
            sent[flow.collective] += round(times * flow.sent(self.layout.size(flow.axis)))
        return sent
