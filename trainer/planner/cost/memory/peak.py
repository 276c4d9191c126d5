"""Finds a layout's peak memory: the largest total over the pipeline ranks and their moments."""

import functools
import itertools
import math
from typing import NamedTuple

from meshmoe.trainer.config.train import MUON_ELEMENTS, OFFLOAD_BUFFERS, OFFLOAD_BYTES
from meshmoe.trainer.parallel.pipeline.schedules import max_pending_receives
from meshmoe.trainer.planner.cost.memory.buffers import Bytes, Margin
from meshmoe.trainer.planner.cost.memory.layer import LayerBytes
from meshmoe.trainer.planner.cost.memory.stage import StageBytes
from meshmoe.trainer.planner.cost.schedule import possible_peaks
from meshmoe.trainer.planner.cost.setting import Setting, count_layers


class Memory(NamedTuple):
    """The peak of the rank that needs the most."""

    parts: Bytes
    extra_rows: float  # the fraction above the mean that the margin allows an expert rank
    at_rest: Bytes  # what the fullest rank holds after its passes

    @property
    def peak(self) -> float:
        return sum(self.parts)

    @property
    def balanced(self) -> float:
        """The peak with balanced routing, which needs no margin."""
        return self.peak - self.parts.margin


def _in_optimizer_step(setting: Setting, stages: list[StageBytes]) -> Bytes:
    total = Bytes()
    for stage in stages:
        total = total.plus(
            stage.at_rest(gathered=False, has_gradients=True, defers=False, done=True)
        )
    # Muon orthogonalises a dense matrix unsharded, and a rank's shard of the stacked experts.
    layout, largest = setting.layout, 0.0
    for dense, experts in setting.units.blocks:
        sizes = [elements for elements, _ in dense.muon]
        largest = max([largest, *sizes, *(size / layout.expert_fsdp for size, _ in experts.muon)])
    element_bytes = 3 * setting.workload.element + (4 if layout.expert_tensor > 1 else 0)
    workspace = min(largest, MUON_ELEMENTS) * layout.expert_tensor * element_bytes
    return total.plus(Bytes(optimizer=4 * largest + max(4 * largest, workspace)))


def _teacher_bytes(setting: Setting) -> Bytes:
    """Size a teacher: its weights, a copy of its head, and its outputs.

    The peak of its forward pass is added too, though that need not fall on the student's.
    """
    if setting.workload.profile.teacher is None or (teacher := setting.frozen) is None:
        return Bytes()
    head = teacher.units.head.unsharded * teacher.workload.element
    outputs = setting.micro_batches if setting.layout.pipeline > 1 else 1
    kept = Bytes(weights=head, activations=outputs * teacher.gathered_hidden_bytes)
    return peak_memory(teacher).parts._replace(logits=0, margin=0).plus(kept)


def _staging_buffers(setting: Setting) -> Bytes:
    """Size the device buffers through which `optimizer.cpu_offload` streams the state."""
    if not setting.workload.config.optimizer.cpu_offload:
        return Bytes()
    units = *setting.units.roots.values(), *itertools.chain(*setting.units.blocks)
    largest = max(unit.optimizer_bytes for unit in units)
    return Bytes(optimizer=OFFLOAD_BUFFERS * min(largest, OFFLOAD_BYTES))


def peak_memory(setting: Setting, limit: float = math.inf) -> Memory:
    """Return the peak, or to save time the first moment that exceeds `limit`."""
    plan, count, margin = setting.stages, setting.micro_batches, Margin(setting)
    kinds = count_layers(stage for stages in setting.ranks.values() for stage in stages)
    layers = {layer: LayerBytes(setting, layer, margin) for layer in kinds}
    stage_bytes = functools.cache(lambda stage: StageBytes(setting, stage, layers, margin))
    received = Bytes(pipeline=max_pending_receives(plan, count) * setting.hidden_bytes)

    largest, most, at_rest = Bytes(), 0.0, Bytes()
    for rank, shapes in setting.ranks.items():
        stages = list(map(stage_bytes, shapes))
        update = _in_optimizer_step(setting, stages)
        at_rest = max(at_rest, update, key=sum)
        if (total := margin.total(update)) > most:
            largest, most = update, total
        fullest = None
        for moment in possible_peaks(plan, count, rank):
            if most > limit:
                break
            if (total := sum(map(StageBytes.total, stages, *moment), received.pipeline)) > most:
                fullest, most = moment, total
        if fullest is not None:
            largest = functools.reduce(
                Bytes.plus, map(StageBytes.level, stages, *fullest), received
            )
        if most > limit:
            break
    teacher = _teacher_bytes(setting)
    at_rest = at_rest.plus(Bytes(weights=teacher.weights))
    peak = teacher.plus(_staging_buffers(setting)).plus(largest)
    peak = peak.plus(Bytes(margin=margin.extra_rows * peak.dispatch))
    return Memory(peak, margin.extra_rows, at_rest)
