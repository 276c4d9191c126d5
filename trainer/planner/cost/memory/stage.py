"""Finds what a pipeline stage holds between its actions, and what each action adds to that.

An action is a forward pass (F), a backward pass (B) or a deferred wgrad (W) of one micro-batch.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from meshmoe.trainer.parallel.pipeline.schedules import Kind
from meshmoe.trainer.planner.cost.memory.buffers import (
    BackwardPass,
    Bytes,
    HeadBytes,
    Margin,
    UnitBytes,
)
from meshmoe.trainer.planner.cost.memory.layer import LayerBytes
from meshmoe.trainer.planner.cost.setting import Layer, Setting, StageShape


class Term(NamedTuple):
    """A part of a rank's memory, with its total worked out once for the many moments it is in."""

    parts: Bytes
    total: float


class StageBytes:
    """The memory of one stage through a step."""

    def __init__(
        self,
        setting: Setting,
        stage: StageShape,
        layers: Mapping[Layer, LayerBytes],
        margin: Margin,
    ) -> None:
        self._setting, self._stage, self._margin = setting, stage, margin
        self._keeps_gathered, self._tied = (
            setting.choice.keep_gathered,
            setting.model.tie_embeddings,
        )
        self._runs = [(layers[layer], count) for layer, count in stage.layers]
        self._root = root = UnitBytes(setting, setting.root(stage))
        self._head = HeadBytes.of(setting) if stage.last else HeadBytes()

        state = Bytes()
        # Outside FSDP, an embedding that is only looked up has no 16-bit working copy.
        self._fp32_embedding = stage.first and not (self._tied or root.in_fsdp)
        self._fp32_embedding &= setting.workload.master_element == 4
        if self._fp32_embedding and setting.workload.low_precision and not setting.dense.reuses:
            state = Bytes(weights=-2 * setting.units.embedding.masters)
        if stage.last and setting.model.last_stage_embeds and not stage.first:
            # The first stage updates the embedding.
            state = Bytes(optimizer=-UnitBytes(setting, setting.units.embedding).state.optimizer)

        output = 0 if stage.last else setting.hidden_bytes  # its first layer saves its input
        in_flight, deferred = Bytes(activations=output, logits=self._head.saved), Bytes()
        units = [(root, 1)]
        for layer, count in self._runs:
            units += (layer.dense, count), (layer.experts, count)
            in_flight = in_flight.plus(layer.saved, count)
            deferred = deferred.plus(layer.deferred, count)
        self._stays_gathered = self._gradient_shards = 0.0
        self._unsharded_gradients = self._all_reduce_buffers = 0.0
        for unit, count in units:
            state = state.plus(unit.state, count)
            self._stays_gathered += count * unit.stays_gathered
            self._gradient_shards += count * unit.gradient_shard
            self._unsharded_gradients += count * unit.reduce_input
            self._all_reduce_buffers += count * unit.all_reduce_buffer
        self._state = state

        # FSDP keeps the input of its last reduce-scatter. A rank's stages share that one buffer.
        self._reduce_inputs = [unit.reduce_input for unit, _ in units if unit.reduce_input] or [0]
        self._reduce_buffer = 0.0
        if not self._keeps_gathered:
            self._reduce_buffer = self._reduce_inputs[-1 if setting.defers_wgrad else 0]
        self._in_flight, self._deferred = self._term(in_flight), self._term(deferred)
        self._output, self._count = output, setting.micro_batches
        self._states: dict[tuple[Any, ...], Term] = {}
        self._peaks: dict[tuple[Kind, bool, bool], Bytes] = {}

    def _term(self, level: Bytes) -> Term:
        return Term(level, self._margin.total(level))

    def total(self, forwards: int, backwards: int, finished: int, action: Kind | None) -> float:
        """Return the sum of `level` with its margin, quickly."""
        return (
            self._without_micro_batches(forwards, backwards, finished, action).total
            + self._in_flight.total * (forwards - backwards)
            + self._deferred.total * (backwards - finished)
        )

    def level(self, forwards: int, backwards: int, finished: int, action: Kind | None) -> Bytes:
        """Return the memory at the peak of `action`, or at rest.

        The counts are of the stage's micro-batches so far. `finished` ones have had their wgrad.
        """
        level = self._without_micro_batches(forwards, backwards, finished, action).parts
        level = level.plus(self._in_flight.parts, forwards - backwards)
        return level.plus(self._deferred.parts, backwards - finished)

    def _without_micro_batches(
        self, forwards: int, backwards: int, finished: int, action: Kind | None
    ) -> Term:
        count, keeps = self._count, self._keeps_gathered
        gathered = forwards > backwards or (keeps and forwards > 0 and backwards < count)
        is_last = action == "B" and keeps and backwards == count - 1
        state = gathered, finished > 0, backwards > finished, finished == count, action, is_last
        if (known := self._states.get(state)) is not None:
            return known
        # The latest gradient that was sent is kept.
        sent = self._setting.hidden_bytes if backwards and self._stage.sends_gradients else 0
        buffers = Bytes(
            gradients=self._reduce_buffer if finished and action else 0,
            pipeline=sent + (self._output if action == "B" else 0),
        )
        level = self.at_rest(*state[:4]).plus(buffers)
        if action is not None:
            key = action, not gathered if action == "F" else not finished, is_last
            if key not in self._peaks:
                self._peaks[key] = max(self._moments(*key), key=self._margin.total)
            level = level.plus(self._peaks[key])
        if self._setting.overlaps and action in ("F", "B"):
            level = level.plus(self._other_pass)
        self._states[state] = self._term(level)
        return self._states[state]

    @functools.cached_property
    def _other_pass(self) -> Bytes:
        """What the other pass of a pair adds: on average, it is halfway through a layer."""
        peaks = (layer.forward(0).plus(layer.saved) for layer, _ in self._runs)
        return Bytes().plus(max(peaks, key=self._margin.total, default=Bytes()), 0.5)

    def at_rest(self, gathered: bool, has_gradients: bool, defers: bool, done: bool) -> Bytes:
        """Return the memory between actions, without the micro-batches that are in flight."""
        if done:
            return self._state.plus(Bytes(gradients=self._gradient_shards))
        gradients = self._root.reduce_input if defers else 0
        if has_gradients and self._keeps_gathered:
            gradients = self._unsharded_gradients
        elif has_gradients:
            gradients += self._gradient_shards
            if self._setting.defers_wgrad:
                gradients += self._all_reduce_buffers
        weights = self._stays_gathered if gathered else 0
        return self._state.plus(Bytes(gradients=gradients, gathered=weights))

    def _moments(self, action: Kind, is_first: bool, is_last: bool) -> Iterator[Bytes]:
        """Yield the possible peaks of an action, relative to the memory at its start."""
        if action == "F":
            return self._forward(gathers=is_first)
        backward = BackwardPass.of(self._setting, is_first=is_first, is_last=is_last)
        return self._backward(backward) if action == "B" else self._wgrad(backward)

    def _forward(self, *, gathers: bool) -> Iterator[Bytes]:
        level = self._in_flight.parts.plus(Bytes(gathered=self._stays_gathered if gathers else 0))
        gather_buffer = self._root.gather_buffer  # FSDP keeps the latest one to the end of the pass
        if self._runs:
            layer = self._runs[-1][0]
            unit = layer.experts if layer.experts.unsharded else layer.dense
            gather_buffer = unit.gather_buffer if gathers or unit.regathered else 0
            yield level.plus(layer.forward(gather_buffer)).minus(Bytes(logits=self._head.saved))
        yield level.plus(Bytes(gathered=gather_buffer, logits=self._head.forward))

    def _backward(self, backward: BackwardPass) -> Iterator[Bytes]:
        root, stage, units = self._root, self._stage, self._setting.units
        reduce_buffer = 0 if backward.is_first else self._reduce_buffer
        # The buffer into which each run's layers are prefetched. Nothing precedes the first run.
        prefetches = [0.0]
        prefetches += [
            one.dense.gather_buffer if one.dense.regathered else 0 for one, _ in self._runs
        ]
        yield Bytes(logits=self._head.backward, gathered=prefetches[-1])

        # A tied embedding's two gradients meet in autograd, so the head's waits for the other.
        tied_here = self._tied and stage.first and stage.last
        head_gradient = 0.0
        if tied_here or (stage.last and root.keeps_new_gradient(backward)):
            head_gradient = units.head.trainable * root.element
        level = Bytes(gradients=head_gradient, logits=-self._head.saved)
        for layer, count in reversed(self._runs):
            same_kind = prefetches.pop()
            # Memory changes evenly along a run, so only its first two layers and its last can peak.
            steps = [(1, same_kind), (count - 2, same_kind)][: count - 1]
            for times, prefetch in (*steps, (1, prefetches[-1])):
                peak, end, reduce_buffer = layer.backward(backward, reduce_buffer, prefetch)
                yield level.plus(peak)
                level = level.plus(end, times)

        if stage.first:
            gradient = units.embedding.trainable * (4 if self._fp32_embedding else root.element)
            yield level.plus(Bytes(gradients=2 * gradient if tied_here else gradient))
        if backward.reduces and root.in_fsdp:
            yield level.plus(root.reduction(backward, reduce_buffer + head_gradient))
        elif root.reduce_input > root.gradient:  # the gradients are cast to fp32
            cast = root.reduce_input if backward.is_first else 0
            yield level.plus(Bytes(gradients=root.gradient - head_gradient + cast))

    def _wgrad(self, backward: BackwardPass) -> Iterator[Bytes]:
        """All of the stage's gradients are unsharded at once, and are reduced only afterwards."""
        workload = self._setting.workload
        expert_gradient = rows = 0.0
        for layer, _ in self._runs:
            if layer.experts.in_fsdp or not workload.on_cpu:
                expert_gradient = max(expert_gradient, layer.experts.gradient)
            if layer.load and layer.load.trainable and not workload.on_cpu:
                rows = max(rows, layer.load.rows * layer.load.token_bytes)
        yield Bytes(gradients=expert_gradient, dispatch=rows)

        level = Bytes().minus(self._deferred.parts)
        unsharded = self._unsharded_gradients - self._root.reduce_input
        reduce_buffer = max(self._reduce_inputs) - (0 if backward.is_first else self._reduce_buffer)
        if not backward.accumulates:
            yield level.plus(Bytes(gradients=unsharded + max(0, reduce_buffer)))
            return
        new_gradients = expert_gradient
        if workload.gather_element < workload.reduce_element:  # they wait to be cast and added
            new_gradients = unsharded * workload.gather_element / workload.reduce_element
        yield level.plus(Bytes(gradients=max(new_gradients or expert_gradient, reduce_buffer)))
