"""Stands in for a pipeline's schedule, which cannot run without the other ranks.

Each stage is taken alone through a few micro-batches. What it held and sent is then laid out along
the real order of the rank's actions.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshmoe.trainer.config.job import Job
from meshmoe.trainer.metrics.tracing import Trace
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.pipeline.runtime import Pipeline, StageRunner, hidden_dtype
from meshmoe.trainer.parallel.pipeline.schedules import max_pending_receives
from meshmoe.trainer.parallel.pipeline.stage import Stage, StepWork
from meshmoe.trainer.parallel.plans import Selection
from meshmoe.trainer.planner.cost.machine import COLLECTIVES
from meshmoe.trainer.planner.cost.order import Moment, in_a_row, moments

# Both open with two forward passes, and have a whole micro-batch in the steady state.
_TOGETHER, _APART = "FFBWFBWBW", "FFBWFFBBWWBW"


class _Action(NamedTuple):
    kind: str
    counts: tuple[int, int, int]  # of F, B and W before it
    before: int  # bytes, above those at the start
    peak: int
    after: int
    sent: Counter[str]


class _Traced:
    def __init__(self, actions: list[_Action], *, splits: bool, keeps: bool) -> None:
        self.actions, self._keeps = actions, keeps
        self.flight = actions[1].after - actions[1].before
        self.put_off = splits and actions[7].after - actions[7].before + self.flight

    def _without_micro_batches(self, level: int, counts: Sequence[int]) -> int:
        forwards, backwards, finished = counts
        return level - self.flight * (forwards - backwards) - self.put_off * (backwards - finished)

    def level(self, counts: Sequence[int], kind: str | None, whole: int) -> int:
        """With these counts behind it: the peak of an action of this kind, or with none at rest."""
        if counts[2] == whole or (kind is None and not counts[0]):
            return self.actions[-1].after * bool(counts[0])
        alike = [one for one in self.actions if bool(one.counts[2]) == bool(counts[2])]
        if kind is None:
            waiting = "W" if counts[1] > counts[2] else "B"
            # Without the buffer of FSDP's latest reduction, which is the acting stage's.
            nearest = next(
                one for one in (alike if self._keeps else self.actions) if one.kind == waiting
            )
            rest = self._without_micro_batches(nearest.before, nearest.counts)
            rest += self.actions[-1].after * bool(counts[2] and not self._keeps)
        else:
            acting = [one for one in alike if one.kind == kind]
            if (n := "FBW".index(kind)) and counts[n] < whole - 1:  # only the last may reduce
                acting = [one for one in acting if one.counts[n] < self.count - 1]
            rest = max(self._without_micro_batches(one.peak, one.counts) for one in acting)
        return rest - self._without_micro_batches(0, counts)

    @property
    def count(self) -> int:
        return self.actions[-1].counts[0]

    def more_sent(self, kind: str, count: int, in_a_row: int) -> int:
        """In a step of `count` micro-batches, beyond what the few that were traced have sent."""
        later = [one for one in self.actions if one.counts[2]]
        each = [[one.sent[kind] for one in later if one.kind == letter] for letter in "FBW"]
        spared = (each[2][0] - each[2][1]) * (in_a_row - 1) * bool(self.put_off)
        return (count - self.count) * sum(sizes[0] for sizes in each) - spared


class Replay(Pipeline):
    def __init__(
        self, trace: Trace, stages: Sequence[Stage], job: Job, meshes: Meshes, selection: Selection
    ) -> None:
        self._trace, self._stages, self._job = trace, stages, job
        self._device, self._hidden = meshes.device, job.config.model.hidden_size
        self._dtype, self._rank = hidden_dtype(job, selection), meshes["pipeline"].rank
        self._sequence_shards = job.layout.tensor if selection.tensor.sequence else 1
        length = job.config.train.seq_length // (job.layout.ring * job.layout.ulysses)
        self._arrived = self._hidden_buffer(job.micro_batch_size, length, self._device)
        self._one = self._arrived.numel() * self._arrived.element_size()

    def _neighbours(self, stage: Stage) -> int:
        plan = self._job.stages
        beside = {stage.index - 1, stage.index + 1} - {-1, len(plan.layer_counts)}
        return sum(plan.rank_of(other) != self._rank for other in beside)

    def forward_and_backward(self, work: StepWork) -> None:
        trace, job = self._trace, self._job
        held, peak, count = trace.held, trace.peak, job.micro_batches
        traced = [self._alone(stage, work) for stage in self._stages]
        repeats = in_a_row(job.stages, count, self._rank)
        for stage, one, times in zip(self._stages, traced, repeats, strict=True):
            for kind in COLLECTIVES:
                trace.sent[kind] += one.more_sent(kind, count, times)
            trace.sent["send"] += count * self._neighbours(stage) * self._one
        levels = (self._level(traced, now) for now in moments(job.stages, count, self._rank))
        trace.peak = max(peak, held + max(levels))

    def _level(self, traced: list[_Traced], moment: Moment) -> int:
        plan = self._job.stages
        total = max_pending_receives(plan, self._job.micro_batches) * self._one
        by_stage = zip(moment.forwards, moment.backwards, moment.finished, strict=True)
        for index, (stage, one, counts) in enumerate(
            zip(self._stages, traced, by_stage, strict=True)
        ):
            kind = moment.kind if index == moment.stage else None
            total += one.level(counts, kind, self._job.micro_batches)
            if counts[1] and stage.index and plan.rank_of(stage.index - 1) != self._rank:
                total += self._one  # the latest gradient that it has sent
        return total

    def _input(self, stage: Stage) -> Tensor | None:
        """A new buffer, which the autograd graph keeps until the backward pass."""
        return torch.empty_like(self._arrived, requires_grad=True) if stage.index else None

    def _alone(self, stage: Stage, work: StepWork) -> _Traced:
        trace, splits = self._trace, self._job.stages.splits_backward
        script, runner = _APART if splits else _TOGETHER, StageRunner(stage, self._dtype)
        runner.begin(
            work._replace(
                micro_batches=script.count("F"), make_micro_batch=lambda _: work.make_micro_batch(0)
            )
        )
        outputs: deque[Tensor] = deque()
        put_off: deque[Callable[[], None]] = deque()
        start, actions = trace.held, []
        for index, kind in enumerate(script):
            before, sent, trace.peak = trace.held, trace.sent.copy(), trace.held
            if kind == "F":
                outputs.append(runner.forward(self._input(stage)))
            elif kind == "B":
                gradient = None if stage.module.span.last else self._arrived
                if outputs[0].requires_grad:
                    torch.autograd.backward(outputs[0], gradient)
                outputs.popleft()
                put_off.append(runner.after_backward())
            else:
                put_off.popleft()()
            forwards, backwards, finished = map(script[:index].count, "FBW")
            peak, after = trace.peak - start, trace.held - start
            counts = forwards, backwards, finished
            actions.append(_Action(kind, counts, before - start, peak, after, trace.sent - sent))
        return _Traced(
            actions, splits=splits, keeps=self._job.config.parallel.keep_weights_gathered is True
        )
