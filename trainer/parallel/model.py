"""This rank's share of the model, in any layout."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshmoe.models.decoder import Decoder
from meshmoe.models.layers.parameters import saved_buffers
from meshmoe.models.moe.router import Router
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.pipeline.runtime import Pipeline
from meshmoe.trainer.parallel.pipeline.stage import Pass, Stage, StepWork
from meshmoe.trainer.parallel.pipeline.tied import TiedEmbedding
from meshmoe.trainer.parallel.plans import Selection
from meshmoe.trainer.parallel.shards import ParameterShard


@dataclass(frozen=True)
class ShardedModel:
    whole: Decoder  # on the meta device: every name and shape, and no plan
    stages: list[Stage]
    shards: list[ParameterShard]  # what the checkpoints see
    meshes: Meshes
    selection: Selection
    pipeline: Pipeline | None
    tied: TiedEmbedding | None
    dtype: torch.dtype  # of the computation
    reduce_dtype: torch.dtype
    compiled: bool

    @functools.cached_property
    def trained(self) -> list[ParameterShard]:
        return [shard for shard in self.shards if shard.parameter.requires_grad]

    @functools.cached_property
    def router_metrics(self) -> list[str]:
        return [
            *dict.fromkeys(n for router in self.whole.routers().values() for n in router.reported)
        ]

    def routers(self) -> dict[int, Router]:
        """This rank's, by layer."""
        return {n: one for stage in self.stages for n, one in stage.module.routers().items()}

    def buffers(self) -> dict[str, Tensor]:
        return {
            name: one for stage in self.stages for name, one in saved_buffers(stage.module).items()
        }

    def begin_step(self) -> None:
        if self.tied is not None:
            self.tied.share_weights()
        self.stages[0].units.begin_step()

    def forward_and_backward(self, work: StepWork) -> None:
        """Leaves the sum of all ranks' gradients in the shards."""
        with self._in_use():
            if self.pipeline is not None:
                self.pipeline.forward_and_backward(work)
            else:
                for index in range(work.micro_batches):
                    self._one_micro_batch(work, index)
        self._sum_what_fsdp_has_not()
        if self.tied is not None:
            self.tied.sum_gradients()

    def _one_micro_batch(self, work: StepWork, index: int) -> None:
        (stage,), (tokens, labels, context) = self.stages, work.make_pass(index)
        stage.units.begin_micro_batch(last=index == work.micro_batches - 1)
        loss = stage.module(tokens, context, labels)
        work.record(loss.detach(), context.reports)
        (loss * work.loss_weight).backward()

    def _sum_what_fsdp_has_not(self) -> None:
        """The gradients of weights outside FSDP, and of those that tensor ranks hold alike."""
        by_axis: dict[tuple[bool, str], list[Tensor]] = {}
        for shard in (shard for stage in self.stages for shard in stage.shards):
            outside = not isinstance(shard.parameter, DTensor)
            axes = (
                shard.placement.replicated_over if outside else "alone",
                shard.placement.alike_over,
            )
            for inner, axis in enumerate(axes):
                if self.meshes[axis].size > 1 and shard.rows and shard.parameter.requires_grad:
                    by_axis.setdefault((bool(inner), axis), []).append(shard.grad)
        for (_, axis), grads in sorted(by_axis.items(), key=lambda item: item[0]):
            parts = [grad.flatten().to(self.meshes.device, self.reduce_dtype) for grad in grads]
            dist.all_reduce(flat := torch.cat(parts), group=self.meshes[axis].group)
            for grad, total in zip(grads, flat.split([len(part) for part in parts]), strict=True):
                grad.copy_(total.view_as(grad))

    def free_sharded_gradients(self) -> None:
        """FSDP adds to a gradient that is there."""
        for shard in (shard for stage in self.stages for shard in stage.shards):
            if isinstance(shard.parameter, DTensor):
                shard.parameter.grad = None

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for stage in self.stages:
                stack.enter_context(stage.resident.in_use())
            yield

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """For `forward`. Its passes are too few to be worth compiling."""
        if self.tied is not None:
            self.tied.share_weights()
        eager = torch.compiler.set_stance if self.compiled else contextlib.nullcontext
        with torch.no_grad(), self._in_use(), eager("force_eager"):
            yield
        for stage in self.stages:
            stage.units.free_all()

    def forward(self, one: Pass) -> Tensor | None:
        """This rank's term of the loss, or with no labels its logits. None without the head."""
        if self.pipeline is not None:
            return self.pipeline.forward(one)
        return self.stages[0].module(one.tokens, one.context, one.labels)
