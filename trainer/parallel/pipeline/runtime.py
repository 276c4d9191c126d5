"""Runs this rank's pipeline stages in the order that `schedules.py` gives.

An action is a forward pass (F), a backward pass (B), the deferred wgrads of one (W), or a receive.
`torch.distributed.pipelining` has the same schedules, but keeps a buffer for everything that a
stage sends or receives in a step. Here a buffer lives only while its micro-batch needs it.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from meshmoe.launch.watchdog import note_progress
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.parallel.fsdp.units import DTYPES
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.pipeline.p2p import P2PCommunicator, P2PHandle
from meshmoe.trainer.parallel.pipeline.schedules import Kind, program
from meshmoe.trainer.parallel.pipeline.stage import MicroBatch, Stage, StepWork
from meshmoe.trainer.parallel.plans import Selection


def hidden_dtype(job: Job, selection: Selection) -> torch.dtype:
    """Return the dtype of the hidden states between layers, so that sending them rounds nothing."""
    plan = job.config.fsdp_plan
    inside = DTYPES[job.param_dtype if plan.cast_forward_inputs else job.precision]
    out = DTYPES[plan.output_dtype] if plan.output_dtype else inside
    if all(layer in selection.units for layer in selection.layers):
        return out
    return torch.promote_types(DTYPES[job.precision], out)


class StageRunner:
    """Takes one stage through a step. Every schedule runs its micro-batches in order."""

    def __init__(self, stage: Stage, dtype: torch.dtype) -> None:
        self.stage, self._dtype = stage, dtype

    def begin(self, work: StepWork) -> None:
        """Start a step."""
        self._work, self._forwards, self._backwards = work, 0, 0
        self._prepare_backward()

    def forward(self, x: Tensor | None) -> Tensor:
        """Run the next forward pass on the previous stage's output `x`, or else on the tokens."""
        out = self.stage.training_forward(self._work, self._forwards, x)
        self._forwards += 1
        note_progress()
        return out.float() if self.stage.module.span.last else out.to(self._dtype).contiguous()

    def _is_last(self) -> bool:
        return self._backwards == self._work.micro_batches - 1

    def _prepare_backward(self) -> None:
        deferring = self.stage.deferred is not None
        self.stage.units.begin_micro_batch(last=self._is_last(), deferring=deferring)

    def after_backward(self) -> Callable[[], None]:
        """Return the W action of the backward pass that has just ended."""
        stage, last = self.stage, self._is_last()
        wgrads = None if stage.deferred is None else stage.deferred.take()
        self._work.after_backward(stage.module.span, self._backwards)
        self._backwards += 1
        self._prepare_backward()

        def finish() -> None:
            if wgrads is not None:
                wgrads()
                stage.units.finish_deferred(last=last)
                self._prepare_backward()
            note_progress()

        return finish


@dataclass
class _Queues:
    """A stage's micro-batches within a step, oldest first."""

    runner: StageRunner
    inputs: deque[P2PHandle] = field(default_factory=deque)
    grad_outputs: deque[P2PHandle] = field(default_factory=deque)
    # Between forward and backward: the input, the output, and the output's send.
    in_flight: deque[tuple[Tensor | None, Tensor, P2PHandle | None]] = field(default_factory=deque)
    wgrads: deque[Callable[[], None]] = field(default_factory=deque)
    sent_grad: P2PHandle | None = None

    def received(self, kind: Kind) -> deque[P2PHandle]:
        return self.inputs if kind == "F" else self.grad_outputs


class Pipeline:
    """Runs this rank's stages, and sends hidden states and their gradients between ranks."""

    def __init__(
        self, stages: Sequence[Stage], job: Job, meshes: Meshes, selection: Selection
    ) -> None:
        self._stages, self._plan, self._rank = stages, job.stages, meshes["pipeline"].rank
        self._device, self._hidden = meshes.device, job.config.model.hidden_size
        self._dtype = hidden_dtype(job, selection)
        self._sequence_shards = job.layout.tensor if selection.tensor.sequence else 1
        self._batch = job.micro_batch_size
        self._length = job.config.train.seq_length // (job.layout.ring * job.layout.ulysses)
        # By the number of micro-batches, which a batch-size ramp changes.
        self._program = functools.cache(functools.partial(program, job.stages, rank=self._rank))
        self._links = P2PCommunicator(meshes)

    def _hidden_buffer(self, batch: int, length: int, device: torch.device | str) -> Tensor:
        shape = batch, length // self._sequence_shards, self._hidden
        return torch.empty(shape, dtype=self._dtype, device=device)

    def forward_and_backward(self, work: StepWork) -> None:
        """Run every action of one step."""
        queues = {stage.index: _Queues(StageRunner(stage, self._dtype)) for stage in self._stages}
        for queue in queues.values():
            queue.runner.begin(work)
        for kind, stage, receive, backward_stage in self._program(work.micro_batches):
            if receive:
                queues[stage].received(kind).append(self._receive(kind, stage))
            elif kind == "F":
                self._forward(queues, stage, backward_stage)
            elif kind == "B":
                with self._backward(queues, stage) as backward:
                    backward()
            else:
                queues[stage].wgrads.popleft()()
        for queue in queues.values():
            if queue.sent_grad is not None:
                queue.sent_grad.wait()

    def _receive(self, kind: Kind, stage: int) -> P2PHandle:
        source = self._plan.rank_of(stage - 1 if kind == "F" else stage + 1)
        return self._links.receive(
            self._hidden_buffer(self._batch, self._length, self._device), source
        )

    def _send(
        self, queues: dict[int, _Queues], kind: Kind, target: int, tensor: Tensor
    ) -> P2PHandle | None:
        """Start a send. Return None if the target stage is on this rank, as at the turn of a V."""
        if target in queues:
            queues[target].received(kind).append(P2PHandle(tensor))
            return None
        return self._links.send(tensor, self._plan.rank_of(target))

    def _is_last(self, stage: int) -> bool:
        return stage == len(self._plan.layer_counts) - 1

    def _forward(self, queues: dict[int, _Queues], stage: int, backward_stage: int | None) -> None:
        """Run a forward pass, overlapped with a backward pass of `backward_stage`, if any."""
        queue = queues[stage]
        x = queue.inputs.popleft().wait().detach().requires_grad_() if stage else None
        forward = functools.partial(queue.runner.forward, x)
        with contextlib.ExitStack() as stack:
            if backward_stage is None:
                out = forward()
            else:
                backward = stack.enter_context(self._backward(queues, backward_stage))
                other = queues[backward_stage].runner.stage
                out = queue.runner.stage.overlap(forward, backward, other)
            last = self._is_last(stage)
            sent = None if last else self._send(queues, "F", stage + 1, out.detach())
        queue.in_flight.append((x, out, sent))

    @contextlib.contextmanager
    def _backward(self, queues: dict[int, _Queues], stage: int) -> Iterator[Callable[[], None]]:
        """Wait for a gradient, yield the backward pass, and then send the gradient of its input."""
        queue = queues[stage]
        x, out, sent = queue.in_flight.popleft()
        grad = None if self._is_last(stage) else queue.grad_outputs.popleft().wait()
        if sent is not None:
            sent.wait()  # complete, since its gradient has come back
        # A first stage may be frozen.
        yield lambda: torch.autograd.backward(out, grad) if out.requires_grad else None
        if x is not None:
            if queue.sent_grad is not None:
                queue.sent_grad.wait()  # it has had a full backward pass to complete
            grad_input = torch.zeros_like(x) if x.grad is None else x.grad.contiguous()
            x.grad = None  # deferred wgrads may keep `x`
            queue.sent_grad = self._send(queues, "B", stage - 1, grad_input)
        finish = queue.runner.after_backward()
        if self._plan.splits_backward:
            queue.wgrads.append(finish)
        else:
            finish()

    def forward(self, batch: MicroBatch) -> Tensor | None:
        """Run a batch of any shape without gradients. Return the head's output, if it is here."""
        x = batch.tokens
        for stage in self._stages:
            span = stage.module.span
            if not span.first and (source := self._plan.rank_of(stage.index - 1)) != self._rank:
                x = self._hidden_buffer(len(batch.tokens), batch.tokens.shape[1], self._device)
                self._links.receive(x, source).wait()
            x = stage.module(x, batch.context, batch.labels)
            if span.last:
                return x
            if (target := self._plan.rank_of(stage.index + 1)) != self._rank:
                self._links.send(x.to(self._dtype).contiguous(), target).wait()
        return None
