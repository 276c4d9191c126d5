"""Stands in for a pipeline schedule in a rehearsal, as the real one needs the other ranks.

Each local stage is traced alone through a short script of actions: forward passes (F), backward
passes (B) and deferred wgrads (W). What it held and sent is then replayed along the real order of
the rank's actions.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.pipeline.runtime import Pipeline, StageRunner, hidden_dtype
from meshmoe.trainer.parallel.pipeline.schedules import max_pending_receives
from meshmoe.trainer.parallel.pipeline.stage import Stage, StepWork
from meshmoe.trainer.parallel.plans import Selection
from meshmoe.trainer.planner.cost.machine import COLLECTIVES
from meshmoe.trainer.planner.cost.schedule import Moment, consecutive_wgrads, moments
from meshmoe.trainer.planner.probe.tracer import Tracer

# Both open with two forward passes, and take one micro-batch through the steady state.
_SCRIPT, _SCRIPT_WITH_DEFERRED_WGRAD = "FFBWFBWBW", "FFBWFFBBWWBW"


class _Counts(NamedTuple):
    """A stage's actions so far."""

    forwards: int
    backwards: int
    finished: int


class _Action(NamedTuple):
    kind: str
    counts: _Counts  # before it
    before: int  # bytes above those at the start of the script, as are the next two
    peak: int
    after: int
    sent: Counter[str]


class _StageTrace:
    """One stage's traced actions, extrapolated to any point of a longer step."""

    def __init__(
        self, actions: list[_Action], plan: Stages, layers: int, *, keeps_gathered: bool
    ) -> None:
        self._actions, self._keeps_gathered = actions, keeps_gathered
        self._traced_micro_batches = actions[-1].counts.forwards
        # What one micro-batch holds from F to B, and from B to W. These actions change only that.
        self._in_flight = actions[1].after - actions[1].before
        self._deferred = 0
        # The other pass of an overlapped pair is, on average, halfway through a layer.
        in_a_layer = actions[1].peak - actions[1].after + self._in_flight // max(1, layers)
        self._other_pass = in_a_layer // 2 if plan.overlaps else 0
        if plan.splits_backward:
            self._deferred = actions[7].after - actions[7].before + self._in_flight

    def _micro_batch_bytes(self, counts: _Counts) -> int:
        in_flight, deferred = counts.forwards - counts.backwards, counts.backwards - counts.finished
        return self._in_flight * in_flight + self._deferred * deferred

    def level(self, counts: _Counts, kind: str | None, micro_batches: int) -> int:
        """Return the stage's bytes at the peak of an action of this kind, or with none at rest."""
        gradients = self._actions[-1].after
        if counts.finished == micro_batches:
            return gradients
        if kind is None and not counts.forwards:
            return 0
        similar = [a for a in self._actions if (a.counts.finished > 0) == (counts.finished > 0)]
        if kind is None:
            # Leave out the buffer of FSDP's latest reduction, which belongs to the acting stage.
            upcoming = "W" if counts.backwards > counts.finished else "B"
            candidates = similar if self._keeps_gathered else self._actions
            nearest = next(one for one in candidates if one.kind == upcoming)
            base = nearest.before - self._micro_batch_bytes(nearest.counts)
            if counts.finished and not self._keeps_gathered:
                base += gradients
        else:
            candidates, index = [one for one in similar if one.kind == kind], "FBW".index(kind)
            if kind != "F" and counts[index] < micro_batches - 1:  # only the last one may reduce
                last = self._traced_micro_batches - 1
                candidates = [one for one in candidates if one.counts[index] < last]
            base = max(one.peak - self._micro_batch_bytes(one.counts) for one in candidates)
            base += self._other_pass if kind != "W" else 0
        return base + self._micro_batch_bytes(counts)

    def untraced_bytes_sent(self, collective: str, micro_batches: int, consecutive: int) -> int:
        """Return what a full step sends beyond the script, given its `consecutive_wgrads`."""
        steady = [one for one in self._actions if one.counts.finished]
        sizes = {k: [one.sent[collective] for one in steady if one.kind == k] for k in "FBW"}
        sent = (micro_batches - self._traced_micro_batches) * sum(s[0] for s in sizes.values())
        if self._deferred:  # the script has one W that follows another, and that sends less
            sent -= (sizes["W"][0] - sizes["W"][1]) * (consecutive - 1)
        return sent


class Replay(Pipeline):
    """A pipeline that runs no schedule, and leaves a step's peak and traffic in the tracer."""

    def __init__(
        self,
        tracer: Tracer,
        stages: Sequence[Stage],
        job: Job,
        meshes: Meshes,
        selection: Selection,
    ) -> None:
        self._tracer, self._stages, self._job = tracer, stages, job
        self._dtype, self._rank = hidden_dtype(job, selection), meshes["pipeline"].rank
        length = job.config.train.seq_length // (job.layout.ring * job.layout.ulysses)
        if selection.tensor.sequence:
            length //= job.layout.tensor
        shape = job.micro_batch_size, length, job.config.model.hidden_size
        self._received = torch.empty(shape, dtype=self._dtype, device=meshes.device)
        self._message_bytes = self._received.numel() * self._received.element_size()

    def forward_and_backward(self, work: StepWork) -> None:
        tracer, plan, count = self._tracer, self._job.stages, self._job.micro_batches
        held, peak = tracer.held, tracer.peak
        traces = [self._trace_alone(stage, work) for stage in self._stages]
        repeats = consecutive_wgrads(plan, count, self._rank)
        for stage, trace, consecutive in zip(self._stages, traces, repeats, strict=True):
            for collective in COLLECTIVES:
                tracer.sent[collective] += trace.untraced_bytes_sent(collective, count, consecutive)
            adjacent = {stage.index - 1, stage.index + 1} - {-1, len(plan.layer_counts)}
            remote = sum(plan.rank_of(other) != self._rank for other in adjacent)
            tracer.sent["send"] += count * remote * self._message_bytes
        levels = (self._level(traces, moment) for moment in moments(plan, count, self._rank))
        tracer.peak = max(peak, held + max(levels))

    def _level(self, traces: list[_StageTrace], moment: Moment) -> int:
        plan, count = self._job.stages, self._job.micro_batches
        total = max_pending_receives(plan, count) * self._message_bytes
        for index, (stage, trace) in enumerate(zip(self._stages, traces, strict=True)):
            counts = _Counts(
                moment.forwards[index], moment.backwards[index], moment.finished[index]
            )
            total += trace.level(counts, moment.actions[index], count)
            if counts.backwards and stage.index and plan.rank_of(stage.index - 1) != self._rank:
                total += self._message_bytes  # the latest gradient that it has sent
        return total

    def _new_input(self, stage: Stage) -> Tensor | None:
        """Return a receive buffer, which the autograd graph keeps until the backward pass."""
        return torch.empty_like(self._received, requires_grad=True) if stage.index else None

    def _trace_alone(self, stage: Stage, work: StepWork) -> _StageTrace:
        tracer, defers_wgrad = self._tracer, self._job.stages.splits_backward
        script = _SCRIPT_WITH_DEFERRED_WGRAD if defers_wgrad else _SCRIPT
        runner = StageRunner(stage, self._dtype)
        runner.begin(
            work._replace(
                micro_batches=script.count("F"),
                make_micro_batch=lambda _: work.make_micro_batch(0),
                after_backward=lambda *_: None,  # it would free that one's image features
            )
        )
        outputs: deque[Tensor] = deque()
        wgrads: deque[Callable[[], None]] = deque()
        start, actions = tracer.held, []
        for index, kind in enumerate(script):
            before, sent, tracer.peak = tracer.held, tracer.sent.copy(), tracer.held
            if kind == "F":
                outputs.append(runner.forward(self._new_input(stage)))
            elif kind == "B":
                gradient = None if stage.module.span.last else self._received
                if outputs[0].requires_grad:
                    torch.autograd.backward(outputs[0], gradient)
                outputs.popleft()
                wgrads.append(runner.after_backward())
            else:
                wgrads.popleft()()
            counts = _Counts(*map(script[:index].count, "FBW"))
            levels = before - start, tracer.peak - start, tracer.held - start
            actions.append(_Action(kind, counts, *levels, tracer.sent - sent))
        keeps_gathered = self._job.config.parallel.keep_weights_gathered is True
        layers = len(stage.module.layers)
        return _StageTrace(actions, self._job.stages, layers, keeps_gathered=keeps_gathered)
