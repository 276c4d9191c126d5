"""The arithmetic, memory traffic and operations of one micro-batch, and the seconds they take."""

import math
from typing import NamedTuple

from meshmoe.trainer.planner.cost.memory import activations
from meshmoe.trainer.planner.cost.shapes import Layer, Part, Setting, Weights

_END_OPERATIONS = 40
# With `cpu_offload`, in bytes a second for a rank: over PCIe, and in host memory. Both are assumed.
_HOST_LINK, _HOST_MEMORY = 4e10, 2.5e10


class Work(NamedTuple):
    matmul: float = 0  # FLOPs
    attention: float = 0
    memory: float = 0  # bytes
    operations: float = 0

    def times(self, factor: float) -> "Work":
        return Work(*(one * factor for one in self))

    def seconds(self, setting: Setting) -> float:
        """A GPU works while the host hands it more. A CPU does both in turn."""
        speeds = setting.shapes.machine.speeds
        device = self.matmul / speeds.matmul + self.attention / speeds.attention
        device, host = device + self.memory / speeds.memory, self.operations * speeds.operation
        return device + host if setting.shapes.on_cpu else max(device, host)


class Passes(NamedTuple):
    """Seconds."""

    forward: float
    inputs: float  # the backward pass, without
    weights: float  # the weights' gradients
    again: float = 0  # recompute
    attention: float = 0  # of all those, in the attention's core
    experts: float = 0  # and in the routed experts


def layer_passes(setting: Setting, layer: Layer) -> Passes:
    shapes, layout, model = setting.shapes, setting.layout, setting.model
    costs = shapes.costs
    dense, experts = setting.layer_units(layer)
    saved = activations.saved(setting, Layer(layer.sparse, "none"))
    padded = 2 * setting.head_size / (model.head_size + model.value_size)
    core = shapes.core_flops / 3 * padded * setting.tokens / layout.tensor
    products = 2.0 * setting.tokens * dense.whole
    weights = costs.weights * shapes.element * (dense.whole + experts.whole * setting.chunks)
    moved = costs.saved * (saved.attention + saved.rest)
    moved += (
        (layout.ring > 1) * layout.ring * 12 * setting.tokens * setting.heads * setting.head_size
    )
    operations = (costs.sparse if layer.sparse else costs.dense) + 20 * (layout.ring - 1)
    routed = 0.0
    if layer.sparse:
        routed = 2 * setting.rows * setting.busiest(layout.expert) * experts.whole / setting.experts
        moved += costs.saved * saved.routed + costs.rows * setting.rows * setting.row
        each = costs.expert * setting.experts
        operations += setting.chunks * (each + costs.chunk * (layout.expert > 1))
    forward = Work(products + routed, core, moved + weights, operations).seconds(setting)
    inputs = Work(products + routed, 2.5 * core, 1.5 * moved + weights, operations).seconds(setting)
    by_weights = Work(products + routed, 0, 2 * weights, operations / 3).seconds(setting)
    again, rerouted = 0.0, 0.0
    if layer.recompute == "full":  # without the experts' down-projection
        rerouted = routed * (2 / 3 if model.moe.gated else 1 / 2)
        repeated = Work(products + rerouted, core, moved + weights, operations)
        again = costs.again * repeated.seconds(setting)
    if layer.recompute == "selective":
        spared = sum(saved) - sum(activations.saved(setting, layer))
        again = Work(0, 0, 2 * costs.saved * spared, operations / 2).seconds(setting)
    speeds, twice = shapes.machine.speeds, layer.recompute == "full"
    beside = core * (3.5 + twice) / speeds.attention, (3 * routed + rerouted) / speeds.matmul
    return Passes(forward, inputs, by_weights, again, *beside)


def end_passes(setting: Setting, part: Part) -> Passes:
    """A stage's, besides its layers'."""
    weights, rows = setting.units["first"].whole, setting.tokens * setting.row
    embedding = Work(0, 0, part.first * (12 * weights + 4 * rows), _END_OPERATIONS)
    logits = setting.tokens * weights / setting.model.hidden_size
    moved = setting.shapes.costs.logits * 4 * logits + 20 * weights + 12 * rows
    head = (
        Work(6 * setting.tokens * weights, 0, moved, _END_OPERATIONS).seconds(setting) * part.last
    )
    twice = setting.choice.stages.schedule == "gpipe" or setting.shapes.machine.precision == "fp16"
    if twice:
        return Passes(head / 3, head + embedding.seconds(setting), 0)
    return Passes(head, embedding.seconds(setting), 0)


def sharding(setting: Setting, weights: Weights, *, experts: bool, root: bool) -> float:
    """A step's seconds in the copies that FSDP makes of a unit, or those made outside it."""
    shapes, count = setting.shapes, setting.micro_batches
    if setting.resident[experts]:
        direct = experts and shapes.on_cpu
        moved = count * (8 + shapes.element) * (not direct) + 6 * (shapes.element == 2)
        return Work(0, 0, moved * weights.whole, count * weights.tensors).seconds(setting)
    passes = 1 if setting.choice.keep_gathered else count
    gathers = passes * (1 + (setting.reshards[experts] and not root))
    moved = gathers * (2 * shapes.gathered * weights.whole + 8 * weights.shard)
    moved += (
        count * (shapes.gathered + 2 * shapes.reduced) * weights.whole + passes * 16 * weights.shard
    )
    calls = (count + gathers + passes) * (2 + weights.tensors) * bool(weights.tensors)
    offloaded = 0 if shapes.holds_state else (gathers + passes) * 4 * weights.shard
    seconds = Work(0, 0, moved, calls * shapes.costs.tensor / 3).seconds(setting)
    return seconds + offloaded / _HOST_LINK


def update(setting: Setting, weights: Weights, *, experts: bool, root: bool) -> float:
    """The optimizer's seconds for a unit."""
    shapes, flops = setting.shapes, 0.0
    if shapes.config.optimizer.kind == "muon" and not root:
        # Five steps of three products, and ranks that hold slices of a matrix all do all of it.
        side = min(setting.model.hidden_size, setting.model.expert_width if experts else math.inf)
        copies = setting.layout.expert_tensor if experts else setting.layout.tensor
        flops = 25 * side * weights.shard * copies
    moved = 4 * weights.shard * (4 + 2 * shapes.states(root))
    seconds = Work(flops, 0, moved, shapes.costs.tensor * weights.tensors).seconds(setting)
    return seconds if shapes.holds_state else seconds + moved / _HOST_MEMORY
