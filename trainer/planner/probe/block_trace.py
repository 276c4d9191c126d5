"""Traces one block's forward and backward pass with fake tensors, as the trainer would run it.

The block is built as the only layer of a middle pipeline stage, so the trainer's own code applies
tensor and context parallelism to it. The process group is fake, and the tensors have no memory.
FSDP is off and all experts are local: the cost model adds their buffers and traffic by formula,
which lets one trace serve every FSDP and expert-parallel size.
"""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from meshmoe.models.kernels.rehearsal import imitating
from meshmoe.trainer import compat
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.plans import FsdpPlanConfig, RecomputePlanConfig
from meshmoe.trainer.config.stages import Stages
from meshmoe.trainer.engine.micro_batch import local_micro_batch
from meshmoe.trainer.parallel.apply import planned_model
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.planner.cost.profile import BlockTrace, ExpertsTrace, Level, Message, Variant
from meshmoe.trainer.planner.probe.rehearse import fake_batch, fake_documents
from meshmoe.trainer.planner.probe.tracer import Scope, Timeline

_STAGES = 3  # the layers before the block, the block, and the layers after it


class TraceError(Exception):
    """The block was built, and cannot run on fake tensors."""


def trace_block(job: Job, variant: Variant, document_length: int | None) -> BlockTrace:
    """Trace a variant. `job` has its tensor, Ulysses and ring sizes, and no other parallelism."""
    job = _as_middle_stage(job, variant)
    documents = fake_documents(job, document_length)
    with compat.fake_world(job.layout.stage, job.layout.world_size):
        meshes = Meshes(job.layout, torch.device("cpu"), None, job.balance_ranks)
        allocate = planned_model(job, meshes)
        try:
            # A GPU's experts keep the same tensors as a CPU's, in far fewer operations.
            with imitating("cuda"), compat.fake_tensors():
                model = allocate(lambda *_: None)  # type: ignore[arg-type]
                return _Recording(model, variant).run(job, fake_batch(job, documents))
        except Exception as error:
            cause = error.__context__ if error.__suppress_context__ else None
            cause = cause or error
            raise TraceError(f"{type(cause).__name__}: {cause}".splitlines()[0]) from error


@dataclass(frozen=True)
class _MiddleStageJob(Job):
    """A job whose second stage is `layer` alone. No config could say that of an MTP layer."""

    layer: int = 0

    @property
    def stages(self) -> Stages:
        return replace(super().stages, layer_counts=(self.layer, 1, 0))


def _as_middle_stage(job: Job, variant: Variant) -> Job:
    config = job.config
    parallel = replace(
        config.parallel,
        pipeline_parallel_size=_STAGES,
        layers_per_stage=[0, config.model.num_layers, 0],
        pipeline_schedule="zero_bubble" if variant.defers_wgrad else "1f1b",
    )
    recompute = RecomputePlanConfig()
    if variant.selective:
        recompute = RecomputePlanConfig("selective", [f"layers.{variant.layer}"])
    config = replace(
        config,
        parallel=parallel,
        recompute_plan=recompute,
        fsdp_plan=FsdpPlanConfig(ignored_modules=["*"]),
        ep_plan=replace(config.ep_plan, apply_modules=[]),
    )
    layout = replace(job.layout, pipeline=_STAGES, world_size=_STAGES * job.layout.world_size)
    job = replace(job, config=config, layout=layout)
    return _MiddleStageJob(**vars(job), layer=variant.layer)


class _Boundary(torch.autograd.Function):
    """Applies one function to a tensor in the forward pass, and another to its gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[..., Tensor]
    ) -> Tensor:
        ctx.on_backward = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.on_backward(grad), None, None


class _Recording:
    """Runs a stage of one block under a `Timeline`, and notes the times of what happens in it."""

    def __init__(self, model: ShardedModel, variant: Variant) -> None:
        self._model, self._variant = model, variant
        (self._stage,) = model.stages
        self._timeline = Timeline()
        self._times: dict[str, int] = {}
        self._expert_input: tuple[int, int, int] | None = None  # tokens, top-k, bytes of a token

    def _note(self, event: str) -> None:
        self._times[event] = self._timeline.now()

    def run(self, job: Job, batch: Any) -> BlockTrace:
        timeline, model = self._timeline, self._model
        tokens = job.config.train.seq_length // (job.layout.ulysses * job.layout.ring)
        length = tokens // job.layout.tensor if model.selection.tensor.sequence else tokens
        shape = 1, length, job.config.model.hidden_size
        x = torch.empty(shape, dtype=model.dtype, requires_grad=self._variant.input_requires_grad)

        def output_gradient(_: Tensor) -> Tensor:
            timeline.mark_as_tokens(grad := torch.empty_like(x))
            return grad

        with self._stage.resident.in_use(), contextlib.ExitStack() as recording:
            self._add_hooks(self._stage.module.layers[str(self._variant.layer)], recording)
            _, labels, context = local_micro_batch(model, batch, training=True, aux_loss_scale=1.0)
            with saved_tensors_hooks(self._pack, lambda tensor: tensor):
                output = self._stage.module(x, context, labels)
            # A scalar stands for the output, which the next block owns and frees.
            loss = _Boundary.apply(output, lambda _: torch.empty(()), output_gradient)
            del output, context
            self._note("forward ends")
            flops, operations = timeline.matmul_flops, timeline.operations
            if loss.requires_grad:
                loss.backward()
            x.grad = None
            self._note("backward ends")

        levels, times = timeline.levels("block"), self._times
        forward_end, backward_end = times["forward ends"], times["backward ends"]
        experts_start = times.get("experts' backward starts", forward_end)
        sizes = [level.variable for level in levels[:forward_end]]
        return BlockTrace(
            tokens=tokens,
            has_backward=loss.requires_grad,
            saved=levels[forward_end],
            deferred=levels[backward_end] if self._variant.defers_wgrad else Level(0, 0, 0),
            forward_peaks=_possible_peaks(levels[:forward_end]),
            early_backward_peaks=_possible_peaks(levels[forward_end : experts_start + 1]),
            late_backward_peaks=_possible_peaks(levels[experts_start:]),
            gradient_bytes=levels[backward_end].gradients,
            forward_matmul_flops=flops,
            backward_matmul_flops=timeline.matmul_flops - flops,
            attention_flops=timeline.attention_flops,
            allocated=sum(max(0, b - a) for a, b in zip([0, *sizes], sizes, strict=False)),
            operations=operations,
            messages=self._messages(),
            experts=self._experts(levels),
        )

    def _pack(self, tensor: Tensor) -> Tensor:
        self._note("last tensor is saved")
        return tensor.detach()  # a saved output would otherwise keep its own node alive

    def _add_hooks(self, block: nn.Module, recording: contextlib.ExitStack) -> None:
        timeline = self._timeline

        def start(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            # Only now: what the decoder makes before its layers is shared by all of them.
            recording.enter_context(timeline)
            timeline.mark_as_tokens(x := args[0].clone())
            return x, *args[1:]

        block.register_forward_pre_hook(start, prepend=True)
        for weight in block.parameters():
            if weight.requires_grad:
                weight.register_hook(self._on_gradient)
        for module in block.modules():
            if hasattr(module, "dispatcher"):
                module.backend = self._in_experts_scope(module.backend)
                module.register_forward_pre_hook(lambda *_: self._note("dispatch starts"))
                module.register_forward_hook(lambda *_: self._note("combine ends"))

    def _on_gradient(self, grad: Tensor | None) -> None:
        if grad is not None:  # None: it is deferred
            self._timeline.mark_as_gradient(grad)

    def _in_experts_scope(self, backend: Any) -> Any:
        """Wrap a backend, so that the timeline tells its tensors from the block's.

        The rows are copied on the way in and out, in both passes, as a dispatcher would copy them.
        """
        timeline = self._timeline

        def crossing(event: str, owner: Scope, then: Scope) -> Callable[[Tensor], Tensor]:
            def copy(rows: Tensor) -> Tensor:
                self._note(event)
                timeline.scope = owner
                rows = rows.clone()
                timeline.scope = then
                return rows

            return copy

        def run(tokens: Tensor, routing: Any, *args: Any) -> Tensor:
            top_k = routing.expert_ids.shape[1]
            self._expert_input = len(tokens), top_k, tokens.shape[1] * tokens.element_size()
            rows = _Boundary.apply(
                tokens,
                crossing("experts start", "dispatcher", "experts"),
                crossing("experts' backward ends", "block", "block"),
            )
            return _Boundary.apply(
                backend(rows, routing, *args),
                crossing("experts end", "block", "block"),
                crossing("experts' backward starts", "dispatcher", "experts"),
            )

        return run

    def _experts(self, levels: list[Level]) -> ExpertsTrace | None:
        if self._expert_input is None:
            return None
        times, inside = self._times, self._timeline.levels("experts")
        saved, deferred = inside[times["forward ends"]], inside[times["backward ends"]]
        backward_start = times.get("experts' backward starts", times["forward ends"])
        return ExpertsTrace(
            *self._expert_input,
            saved=saved.variable,
            deferred=deferred.variable if self._variant.defers_wgrad else 0,
            output_is_saved=times.get("last tensor is saved", 0) > times["combine ends"],
            forward_level=levels[times["experts start"]],
            backward_level=levels[backward_start],
            level_after_backward=levels[times.get("experts' backward ends", backward_start)],
        )

    def _messages(self) -> list[Message]:
        meshes, times = self._model.meshes, self._times
        # Axes with the same ranks share a group. The last one that is listed here names it.
        names = "sequence", "ring", "ulysses", "tensor"
        axes = {meshes[name].group.group_name: name for name in names}
        in_experts = range(times.get("dispatch starts", 0), times.get("combine ends", 0))
        counts = Counter(
            (
                axes.get(call.group.group_name, "sequence"),
                call.collective,
                call.size,
                time > times["forward ends"],
                time < times.get("last tensor is saved", 0),
                time in in_experts,
            )
            for time, call in self._timeline.calls
        )
        return [Message(*fields, calls) for fields, calls in counts.items()]


def _possible_peaks(levels: list[Level]) -> list[Level]:
    """Return the levels that no other level exceeds in every part."""
    peaks: list[Level] = []
    for level in sorted(set(levels), reverse=True):
        if not any(all(a >= b for a, b in zip(peak, level, strict=True)) for peak in peaks):
            peaks.append(level)
    return peaks
