"""Turns FLOPs, memory traffic and kernel launches into seconds on one rank."""

import math
from typing import NamedTuple

from meshmoe.trainer.planner.cost.experts import ExpertLoad, rank_imbalance
from meshmoe.trainer.planner.cost.setting import Block, Layer, Part, Setting, StageShape, UnitSize

_END_OPERATIONS = 40  # of the embedding, and of the head
_RING_STEP_OPERATIONS = 20
_DEQUANTISING = 8  # bytes of memory traffic for an NF4 weight, in torch's kernels
_SPLIT_AND_JOIN = 60  # and for a master's halves, under `optimizer.reuse_fp32_param`
_CAST, _EMULATED_CAST = 3, 60  # and for an operand's cast to FP8
ATTENTION_BACKWARD = 2.5  # times the forward pass, as FlashAttention recomputes the scores
# With `cpu_offload`, in bytes a second for a rank: over PCIe, and in host memory. Both are assumed.
_HOST_LINK, _HOST_MEMORY = 4e10, 2.5e10


def work_seconds(
    part: Part,
    matmul: float = 0,
    attention: float = 0,
    memory: float = 0,
    operations: float = 0,
) -> float:
    """Time so many FLOPs, bytes and operations. A GPU computes while the host launches more."""
    speeds = part.workload.machine.speeds
    device = matmul / speeds.matmul + attention / speeds.attention + memory / speeds.memory
    host = operations * speeds.operation
    return device + host if part.workload.on_cpu else max(device, host)


class Passes(NamedTuple):
    """The seconds of one micro-batch."""

    forward: float
    dgrad: float = 0  # the backward pass without the weights' gradients
    wgrad: float = 0
    recompute: float = 0
    # Of those, what can overlap the ring's traffic, and the dispatcher's:
    attention: float = 0
    experts: float = 0

    @property
    def total(self) -> float:
        return self.forward + self.dgrad + self.wgrad + self.recompute


def _cast_bytes(setting: Setting, layer: Layer, block: Block) -> float:
    """Return the memory traffic of one pass's FP8 casts, of the weights and of what they meet."""
    workload, layout, elements = setting.workload, setting.layout, 0.0
    load = ExpertLoad(setting, layer, block) if block.trace.experts else None
    for weight in workload.profile.parameters(layout.tensor).blocks[layer.kind]:
        if weight.is_matmul_weight:
            *_, outputs, inputs = shape = weight.local_shape(layout)
            rows, calls = (
                (load.rows, load.chunks)
                if load and "expert" in weight.axes
                else (setting.tokens, 1)
            )
            # The forward pass casts the inputs, and the backward pass the outputs' gradient.
            elements += calls * math.prod(shape) + rows * (inputs + outputs) / 2
    return elements * (_CAST if workload.machine.fp8_gain > 1 else _EMULATED_CAST)


def layer_passes(setting: Setting, layer: Layer) -> Passes:
    """Time one layer, from its trace and from the rows that reach its experts."""
    workload, layout, overheads = setting.workload, setting.layout, setting.workload.overheads
    block, (dense, experts) = setting.block(layer), setting.units.blocks[layer.kind]
    trace, scale = block
    matmul, attention = trace.forward_matmul_flops * scale, trace.attention_flops * scale
    memory = overheads.allocated * trace.allocated * scale
    operations = overheads.traced_operation * trace.operations
    if layout.ring > 2:  # each step beyond the traced two merges an output in fp32
        memory += (
            (layout.ring - 2) * 12 * setting.tokens * setting.model.hidden_size / layout.tensor
        )
        operations += (layout.ring - 2) * _RING_STEP_OPERATIONS

    routed = routed_wgrad = routed_again = 0.0  # FLOPs
    chunks = 1
    if trace.experts is not None:
        load = ExpertLoad(setting, layer, block)
        chunks = load.chunks
        routed = load.rows * rank_imbalance(setting).per_layer * load.flops_per_row
        routed_wgrad = routed if load.trainable else 0
        # Recompute skips the down-projection, unless the block saves something computed from it.
        routed_again = routed if load.trace.output_is_saved else routed * (1 - 1 / load.matrices)
        memory += overheads.saved * load.saved
        memory += overheads.expert_rows * load.rows * load.token_bytes
        operations += overheads.experts_call + chunks * overheads.expert * load.experts
        if layout.expert > 1:
            operations += chunks * overheads.dispatch_chunk
        if load.relayed:
            memory += overheads.expert_rows * load.relayed * load.token_bytes
            operations += overheads.dispatch_chunk
        if setting.spare_slots:  # counting and planning, and with replicas a second call
            operations += overheads.dispatch_chunk / 4
        if load.replica_bytes:
            memory += 4 * (load.replica_bytes + load.received * load.token_bytes)
            operations += overheads.experts_call + overheads.dispatch_chunk
        if setting.overlaps:  # handovers between the two threads
            operations += overheads.dispatch_chunk / 2
    per_weight = overheads.weights * workload.element
    weights = per_weight * (dense.unsharded + experts.unsharded * chunks)
    weights += _DEQUANTISING * (dense.packed * layout.fsdp + experts.packed * layout.expert_fsdp)
    gain = workload.machine.fp8_gain if workload.fp8 else 1  # of the forward GEMMs and the dgrads
    if workload.fp8:
        weights += _cast_bytes(setting, layer, block)
    forward = work_seconds(
        setting, (matmul + routed) / gain, attention, memory + weights, operations
    )
    speeds = workload.machine.speeds
    if not trace.has_backward:
        return Passes(forward, 0, 0, 0, attention / speeds.attention, routed / speeds.matmul)

    # A matmul's dgrad costs as much as its forward pass, so the rest of the backward is wgrad.
    backward = trace.backward_matmul_flops * scale
    dgrad_flops = min(backward, matmul)
    attention_backward = ATTENTION_BACKWARD * attention
    dgrad = work_seconds(
        setting,
        (dgrad_flops + routed) / gain,
        attention_backward,
        1.5 * memory + weights,
        operations,
    )
    wgrad = 0.0
    if trainable := dense.trainable + experts.trainable * chunks:
        flops = backward - dgrad_flops + routed_wgrad
        wgrad = work_seconds(setting, flops, 0, 2 * per_weight * trainable, operations / 3)

    recompute = 0.0
    all_attention, all_routed = attention + attention_backward, 2 * routed + routed_wgrad
    if layer.recompute == "full":
        again = work_seconds(
            setting, (matmul + routed_again) / gain, attention, memory + weights, operations
        )
        recompute = overheads.recompute * again
        all_attention += attention
        all_routed += routed_again
    elif layer.recompute == "selective":
        selective = setting.block(layer, selective=True)
        dropped = max(0, block.size(trace.saved) - selective.size(selective.trace.saved))
        recompute = work_seconds(setting, 0, 0, 2 * overheads.saved * dropped, operations / 2)
    overlappable = all_attention / speeds.attention, all_routed / speeds.matmul
    return Passes(forward, dgrad, wgrad, recompute, *overlappable)


def end_passes(setting: Setting, stage: StageShape) -> Passes:
    """Time a stage's embedding and head, if it has them."""
    units, hidden = setting.units, setting.gathered_hidden_bytes
    memory: float = 12 * units.embedding.trainable + 4 * hidden if stage.first else 0
    embedding = work_seconds(setting, memory=memory, operations=_END_OPERATIONS)
    if not stage.last:
        return Passes(0, embedding)
    logits = setting.tokens * units.head.unsharded / setting.model.hidden_size
    flops = setting.tokens * (4 * units.head.unsharded + 2 * units.head.trainable)
    memory = setting.workload.overheads.logits * 4 * logits + 12 * hidden
    memory += 8 * units.head.unsharded + 12 * units.head.trainable
    head = work_seconds(setting, flops, 0, memory, _END_OPERATIONS)
    # Each MTP layer projects two hidden states to one, and runs the head again.
    joining = 12 * setting.tokens / setting.layout.tensor * setting.model.hidden_size**2
    head += setting.model.mtp.num_layers * (head + work_seconds(setting, joining, 0, 24 * hidden))
    if setting.recomputes_logits:
        return Passes(head / 3, head + embedding)
    return Passes(head, embedding)


def gathers_per_step(setting: Setting, unit: UnitSize, *, has_backward: bool) -> int:
    """Count how often FSDP all-gathers a unit in a step."""
    passes = 1 if setting.choice.keep_gathered else setting.micro_batches
    regathers = has_backward and setting.sharding(unit).reshards and not unit.root
    return 2 * passes if regathers else passes


def copy_seconds(setting: Setting, unit: UnitSize, *, has_backward: bool) -> float:
    """Time a step's copies and casts of a unit's weights and gradients, in FSDP or outside it."""
    workload, count = setting.workload, setting.micro_batches
    if not unit.tensors:
        return 0
    if setting.sharding(unit).resident:
        memory: float = 6 * unit.masters if workload.low_precision else 0
        if not (unit.experts and workload.on_cpu):  # those add their gradients in place
            memory += count * (2 * workload.master_element + workload.element) * unit.trainable
        return work_seconds(setting, memory=memory, operations=count * unit.tensors)
    reductions = 1 if setting.choice.keep_gathered else count
    gathers = gathers_per_step(setting, unit, has_backward=has_backward)
    gathered = unit.gathered_bytes(workload.gather_element) * setting.sharding(unit).shards
    memory = gathers * (2 * gathered + 2 * unit.stored_bytes)
    memory += count * (workload.gather_element + 2 * workload.reduce_element) * unit.trainable
    memory += reductions * 16 * unit.trainable_shard
    calls = (count + gathers + reductions) * (2 + unit.tensors)
    seconds = work_seconds(
        setting, memory=memory, operations=calls * workload.overheads.parameter / 3
    )
    if workload.offloaded:
        seconds += (
            gathers * unit.stored_bytes
            + workload.master_element * reductions * unit.trainable_shard
        ) / _HOST_LINK
    return seconds


def optimizer_seconds(part: Part, unit: UnitSize) -> float:
    """Time the optimizer's update of a unit."""
    workload, layout = part.workload, part.layout
    if not unit.trainable:
        return 0
    # Newton-Schulz is five steps of three matmuls. Ranks that split a matrix each do all of it.
    copies = layout.expert_tensor if unit.experts else layout.tensor
    flops = 25 * sum(size * side for size, side in unit.muon) * copies / part.sharding(unit).shards
    memory = 4 * workload.master_element * unit.trainable_shard + 2 * unit.optimizer_bytes
    seconds = work_seconds(part, flops, 0, memory, workload.overheads.parameter * unit.tensors)
    # The state's two directions overlap each other and the update.
    seconds = max(seconds, workload.offloaded_state * unit.optimizer_bytes / _HOST_LINK)
    if part.sharding(unit).reuses:
        seconds += work_seconds(part, memory=_SPLIT_AND_JOIN * unit.masters)
    return seconds + memory / _HOST_MEMORY if workload.offloaded else seconds
