"""Runs this rank's pipeline stages in the order of `meshmoe.trainer.parallel.pipeline.schedules`.

`torch.distributed.pipelining` has the same orders, but keeps a buffer for everything that a stage
sends or receives in a step. Here a buffer lives only while its micro-batch needs it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from meshmoe.launch.watchdog import note_progress
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.parallel.fsdp.units import DTYPES
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.pipeline.p2p import Links, Transfer
from meshmoe.trainer.parallel.pipeline.schedules import Kind, program
from meshmoe.trainer.parallel.pipeline.stage import Pass, Stage, StepWork
from meshmoe.trainer.parallel.plans import Selection


def stream_dtype(job: Job, selection: Selection) -> torch.dtype:
    """That in which one layer hands over to the next, so that a cut between them rounds nothing."""
    plan = job.config.fsdp_plan
    inside = DTYPES[job.param_dtype if plan.cast_forward_inputs else job.precision]
    out = DTYPES[plan.output_dtype] if plan.output_dtype else inside
    if all(f"layers.{n}" in selection.units for n in range(job.config.model.num_layers)):
        return out
    return torch.promote_types(DTYPES[job.precision], out)


class Runner:
    """Every schedule takes a stage through its micro-batches in order, so it only has to count."""

    def __init__(self, stage: Stage, dtype: torch.dtype) -> None:
        self._stage, self._dtype = stage, dtype

    def begin(self, work: StepWork) -> None:
        self._work, self._forwards, self._backwards = work, 0, 0
        self._prepare_backward()

    def forward(self, x: Tensor | None) -> Tensor:
        """`x` is the previous stage's output. The first stage takes the tokens instead."""
        module, work = self._stage.module, self._work
        tokens, labels, context = work.make_pass(self._forwards)
        self._forwards += 1
        out = module(tokens if module.span.first else x, context, labels)
        work.record(out.detach() if module.span.last else None, context.reports)
        note_progress()
        if module.span.last:
            return (out * work.loss_weight).float()
        return out.to(self._dtype).contiguous()

    def _is_last(self) -> bool:
        return self._backwards == self._work.micro_batches - 1

    def _prepare_backward(self) -> None:
        postponing = self._stage.postponed is not None
        self._stage.units.begin_micro_batch(last=self._is_last(), postponing=postponing)

    def after_backward(self) -> Callable[[], None]:
        """Returns the rest of that backward pass, for the schedule to run when it has time."""
        stage, last = self._stage, self._is_last()
        rest = None if stage.postponed is None else stage.postponed.take()
        self._backwards += 1
        self._prepare_backward()

        def finish() -> None:
            if rest is not None:
                rest()
                stage.units.finish_postponed(last=last)
                self._prepare_backward()
            note_progress()

        return finish


@dataclass
class _Queues:
    """A stage's micro-batches within a step, oldest first."""

    runner: Runner
    inputs: deque[Transfer] = field(default_factory=deque)
    grad_outputs: deque[Transfer] = field(default_factory=deque)
    # Between forward and backward: the input, the output, and the output's send.
    in_flight: deque[tuple[Tensor | None, Tensor, Transfer | None]] = field(default_factory=deque)
    wgrads: deque[Callable[[], None]] = field(default_factory=deque)
    sent_grad: Transfer | None = None

    def arrivals(self, kind: Kind) -> deque[Transfer]:
        return self.inputs if kind == "F" else self.grad_outputs


class Pipeline:
    def __init__(
        self, stages: Sequence[Stage], job: Job, meshes: Meshes, selection: Selection
    ) -> None:
        self._stages, self._plan, self._place = stages, job.stages, meshes["pipeline"].rank
        self._device, self._hidden = meshes.device, job.config.model.hidden_size
        self._dtype = stream_dtype(job, selection)
        self._parts = job.layout.tensor if selection.tensor.sequence else 1
        self._batch = job.micro_batch_size
        self._length = job.config.train.seq_length // (job.layout.ring * job.layout.ulysses)
        self._program = program(job.stages, job.micro_batches, self._place)
        self._links = Links(meshes)

    def _stream(self, batch: int, length: int, device: torch.device | str) -> Tensor:
        shape = batch, length // self._parts, self._hidden
        return torch.empty(shape, dtype=self._dtype, device=device)

    def forward_and_backward(self, work: StepWork) -> None:
        queues = {stage.index: _Queues(Runner(stage, self._dtype)) for stage in self._stages}
        for one in queues.values():
            one.runner.begin(work)
        for kind, stage, receive in self._program:
            if receive:
                queues[stage].arrivals(kind).append(self._receive(kind, stage))
            elif kind == "F":
                self._forward(queues, stage)
            elif kind == "B":
                self._backward(queues, stage)
            else:
                queues[stage].wgrads.popleft()()
        for one in queues.values():
            if one.sent_grad is not None:
                one.sent_grad.wait()

    def _receive(self, kind: Kind, stage: int) -> Transfer:
        source = self._plan.home(stage - 1 if kind == "F" else stage + 1)
        return self._links.receive(self._stream(self._batch, self._length, self._device), source)

    def _send(
        self, queues: dict[int, _Queues], kind: Kind, target: int, tensor: Tensor
    ) -> Transfer | None:
        """None if the target stage is on this rank, as at the turn of a V."""
        if target in queues:
            queues[target].arrivals(kind).append(Transfer(tensor))
            return None
        return self._links.send(tensor, self._plan.home(target))

    def _is_last(self, stage: int) -> bool:
        return stage == len(self._plan.layer_counts) - 1

    def _forward(self, queues: dict[int, _Queues], stage: int) -> None:
        own = queues[stage]
        x = own.inputs.popleft().wait().detach().requires_grad_() if stage else None
        out = own.runner.forward(x)
        sent = None if self._is_last(stage) else self._send(queues, "F", stage + 1, out.detach())
        own.in_flight.append((x, out, sent))

    def _backward(self, queues: dict[int, _Queues], stage: int) -> None:
        own = queues[stage]
        x, out, sent = own.in_flight.popleft()
        grad = None if self._is_last(stage) else own.grad_outputs.popleft().wait()
        if sent is not None:
            sent.wait()  # long over, as its gradient has come back
        if out.requires_grad:  # a first stage may be frozen
            torch.autograd.backward(out, grad)
        if x is not None:
            if own.sent_grad is not None:
                own.sent_grad.wait()  # it has had a whole backward pass to leave
            grad_input = torch.zeros_like(x) if x.grad is None else x.grad.contiguous()
            x.grad = None  # deferred wgrads may keep `x`
            own.sent_grad = self._send(queues, "B", stage - 1, grad_input)
        finish = own.runner.after_backward()
        if self._plan.splits_backward:
            own.wgrads.append(finish)
        else:
            finish()

    def forward(self, one: Pass) -> Tensor | None:
        """With no backward pass, and in any shape. The head's result, if this rank has the head."""
        x = one.tokens
        for stage in self._stages:
            span = stage.module.span
            if not span.first and (source := self._plan.home(stage.index - 1)) != self._place:
                x = self._stream(len(one.tokens), one.tokens.shape[1], self._device)
                self._links.receive(x, source).wait()
            x = stage.module(x, one.context, one.labels)
            if span.last:
                return x
            if (target := self._plan.home(stage.index + 1)) != self._place:
                self._links.send(x.to(self._dtype).contiguous(), target).wait()
        return None
