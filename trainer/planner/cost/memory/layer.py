"""Finds the peak of one layer's forward pass and of its backward pass.

The block's own tensors come from its trace. FSDP's and the dispatcher's buffers are added to them
at each moment that could be the peak.
"""

from collections.abc import Iterator
from typing import NamedTuple

from meshmoe.trainer.planner.cost.experts import ExpertLoad
from meshmoe.trainer.planner.cost.memory.buffers import BackwardPass, Bytes, Margin, UnitBytes
from meshmoe.trainer.planner.cost.profile import Level
from meshmoe.trainer.planner.cost.setting import Layer, Setting

# Of what the experts keep for a deferred wgrad, the fraction that they had not already saved.
_NEWLY_DEFERRED = 0.6


class BackwardBytes(NamedTuple):
    """A layer's backward pass, relative to the memory at its start."""

    peak: Bytes
    end: Bytes
    reduce_buffer: float  # FSDP keeps its latest reduce-scatter's input until the next one


class LayerBytes:
    """The memory of one kind of layer, for one micro-batch."""

    def __init__(self, setting: Setting, layer: Layer, margin: Margin) -> None:
        self._setting, self._margin = setting, margin
        self.dense, self.experts = (UnitBytes(setting, u) for u in setting.units.blocks[layer.kind])
        self._block = block = setting.block(layer, selective=layer.recompute == "selective")
        self.load = ExpertLoad(setting, layer, block) if block.trace.experts else None
        self._experts_saved = self.load.saved if self.load else 0
        # What stays from the forward pass to the backward pass, and from there to a deferred wgrad.
        self.saved = Bytes(activations=block.size(block.trace.saved), dispatch=self._experts_saved)
        if layer.recompute == "full" and block.trace.has_backward:
            self.saved = Bytes(activations=setting.hidden_bytes)
        self.deferred = Bytes()
        if setting.defers_wgrad:
            deferring = setting.block_with_deferred_wgrad(layer)
            experts = deferring.trace.experts
            self.deferred = Bytes(
                activations=deferring.size(deferring.trace.deferred),
                dispatch=self.load.deferred(experts) if self.load and experts else 0,
            )
        self._backward: dict[tuple[BackwardPass, float, float], BackwardBytes] = {}

    def forward(self, gather_buffer: float) -> Bytes:
        """Return the peak, relative to the memory at the end of the pass."""
        block, load = self._block, self.load
        peak = Bytes(activations=max(map(block.size, block.trace.forward_peaks)))
        if load is not None:
            in_experts = Bytes(
                activations=block.size(load.trace.forward_level),
                dispatch=self._experts_saved + load.forward_buffers(),
                gathered=load.dequantised,
            )
            peak = max(peak, in_experts, key=self._margin.total)
        gathered = self.dense.regathered + self.experts.regathered + gather_buffer
        return peak.plus(Bytes(gathered=gathered)).minus(self.saved)

    def backward(
        self, backward: BackwardPass, reduce_buffer: float, prefetch: float
    ) -> BackwardBytes:
        """`prefetch` is the buffer into which the next layer's weights are being gathered."""
        if not self._block.trace.has_backward:
            return BackwardBytes(Bytes(), Bytes(), reduce_buffer)
        key = backward, reduce_buffer, prefetch
        if key not in self._backward:
            end = self.deferred.minus(self.saved)
            for unit in (self.experts, self.dense):
                end = end.plus(unit.after_backward(backward, deferred=self._setting.defers_wgrad))
            latest = reduce_buffer
            if backward.reduces:
                latest = self.dense.reduce_input or self.experts.reduce_input or reduce_buffer
            peak = max(self._moments(*key), key=self._margin.total)
            end = end.plus(Bytes(gradients=latest - reduce_buffer))
            self._backward[key] = BackwardBytes(peak, end, latest)
        return self._backward[key]

    def _traced(self, backward: BackwardPass, *levels: Level) -> Bytes:
        """Return the largest of these levels of the trace, plus what the wgrads have left."""
        block, after_all_wgrads = self._block, Bytes()
        if self._setting.defers_wgrad:
            after_all_wgrads = Bytes(activations=self.deferred.activations)
        elif self.dense.keeps_new_gradient(backward):
            after_all_wgrads = Bytes(gradients=self.dense.gradient)
        traced_gradients = max(1, block.trace.gradient_bytes)
        per_gradient_byte = sum(after_all_wgrads) / traced_gradients
        level = max(levels, key=lambda one: block.size(one) + one.gradients * per_gradient_byte)
        activations = Bytes(activations=block.size(level))
        return activations.plus(after_all_wgrads, level.gradients / traced_gradients)

    def _moments(
        self, backward: BackwardPass, reduce_buffer: float, prefetch: float
    ) -> Iterator[Bytes]:
        """Yield the possible peaks of the backward pass, in the order in which they happen."""
        dense, experts, load, trace = self.dense, self.experts, self.load, self._block.trace
        deferred = self._setting.defers_wgrad
        # A traced level includes what was saved, which full recompute has just made again.
        base = Bytes(gathered=dense.regathered + prefetch).minus(self.saved)
        if load is not None:
            early = base.plus(Bytes(gathered=experts.regathered, dispatch=self._experts_saved))
            yield early.plus(self._traced(backward, *trace.early_backward_peaks))
            early = early.plus(self._traced(backward, load.trace.backward_level))
            if experts.regathered:  # the experts are gathered before the next layer is
                yield early.plus(Bytes(gathered=experts.gather_buffer - prefetch))

            # Outside FSDP, a CPU's experts add their gradients straight to the step's total.
            in_place = self._setting.workload.on_cpu and not experts.in_fsdp
            rows, gradients = load.backward_buffers(0 if deferred or in_place else experts.gradient)
            rows += self.deferred.dispatch * _NEWLY_DEFERRED
            margin = load.busiest_expert_margin()
            in_experts = Bytes(gradients=gradients, dispatch=rows, margin=margin)
            yield early.plus(in_experts._replace(gathered=load.dequantised))

            base = base.plus(Bytes(dispatch=self.deferred.dispatch))
            after = base.plus(self._traced(backward, load.trace.level_after_backward))
            if backward.reduces and experts.reduce_input:
                yield after.plus(experts.reduction(backward, reduce_buffer))
                base = base.plus(Bytes(gradients=experts.reduce_input - reduce_buffer))
                reduce_buffer = experts.reduce_input
            elif backward.is_first and not deferred:  # the first gradient may be cast to fp32
                uncast = experts.gradient if experts.reduce_input > experts.gradient else 0
                yield after.plus(Bytes(gradients=experts.reduce_input + uncast))
            base = base.plus(experts.after_backward(backward, deferred=deferred))
        yield base.plus(self._traced(backward, *trace.late_backward_peaks))
        if backward.reduces and dense.reduce_input:
            reduction = dense.reduction(backward, reduce_buffer)
            grad_input = self._setting.hidden_bytes
            yield base.plus(reduction._replace(gathered=-dense.unsharded, activations=grad_input))
