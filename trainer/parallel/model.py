"""This rank's shard of the model, with one interface for every layout."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshmoe.models.decoder import Decoder
from meshmoe.models.layers.parameters import saved_buffers
from meshmoe.models.moe.router import Router
from meshmoe.trainer.parallel.gradients import all_reduce_remaining
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.pipeline.runtime import Pipeline
from meshmoe.trainer.parallel.pipeline.stage import MicroBatch, Stage, StepWork
from meshmoe.trainer.parallel.pipeline.tied import TiedEmbedding
from meshmoe.trainer.parallel.placement import ParameterShard
from meshmoe.trainer.parallel.plans import Selection
from meshmoe.trainer.parallel.vision.encoder import LoadedImages, ShardedEncoder
from meshmoe.trainer.parallel.vision.exchange import Features


@dataclass(frozen=True)
class ShardedModel:
    """This rank's pipeline stages. Without a pipeline there is one, which has every layer.

    A rank that runs only the vision encoder has no stage.
    """

    meta_model: Decoder  # the unsharded model on the meta device: every name and global shape
    stages: list[Stage]
    shards: list[ParameterShard]  # what the optimizer and the checkpoints see
    meshes: Meshes
    selection: Selection
    pipeline: Pipeline | None
    overlaps: bool  # a backward pass runs in turns with the next micro-batch's forward pass
    tied: TiedEmbedding | None
    vision: ShardedEncoder | None
    dtype: torch.dtype  # of the computation
    reduce_dtype: torch.dtype
    compiled: bool

    @functools.cached_property
    def trained(self) -> list[ParameterShard]:
        """The shards of the parameters that are not frozen."""
        return [shard for shard in self.shards if shard.parameter.requires_grad]

    @property
    def vision_shards(self) -> list[ParameterShard]:
        """Those of `shards` that are the vision encoder's."""
        return self.vision.shards if self.vision else []

    @functools.cached_property
    def router_metrics(self) -> list[str]:
        """The names of the metrics that custom routers report, on any stage."""
        routers = self.meta_model.routers().values()
        return list(dict.fromkeys(name for router in routers for name in router.reported))

    def modules(self) -> list[Decoder]:
        """Return the module of each of this rank's stages."""
        return [stage.module for stage in self.stages]

    def routers(self) -> dict[int, Router]:
        """Return this rank's routers, by layer."""
        return {n: router for module in self.modules() for n, router in module.routers().items()}

    def buffers(self) -> dict[str, Tensor]:
        """Return this rank's persistent buffers, by name."""
        return {n: b for module in self.modules() for n, b in saved_buffers(module).items()}

    def begin_step(self) -> None:
        """Send out the weights that the last optimizer step has changed."""
        if self.tied is not None:
            self.tied.share_weights()
        if self.stages:
            self.stages[0].units.begin_step()

    def image_features(self, images: LoadedImages | None) -> Features:
        """Encode a global batch's images for calls to `forward`. This is a collective."""
        if self.vision is None:
            return Features()
        assert images is not None
        return self.vision.features(images)

    def training_on(
        self, images: LoadedImages | None
    ) -> contextlib.AbstractContextManager[Features]:
        """Run the vision encoder's forward and backward passes around `forward_and_backward`."""
        if self.vision is None:
            return contextlib.nullcontext(Features())
        assert images is not None
        return self.vision.training(images)

    def forward_and_backward(self, work: StepWork) -> None:
        """Run a step's micro-batches, and leave the sum of all ranks' gradients in the shards."""
        with self._working_weights(), contextlib.ExitStack() as stack:
            for stage in self.stages:
                stack.enter_context(stage.units.reusing_masters(stage.shards))
            if self.pipeline is not None:
                self.pipeline.forward_and_backward(work)
            elif self.stages:
                self._accumulate(work)
        all_reduce_remaining(self._stage_shards(), self.meshes, self.reduce_dtype)
        if self.tied is not None:
            self.tied.sum_gradients()

    def _accumulate(self, work: StepWork) -> None:
        """Run the micro-batches without a pipeline."""
        (stage,), ahead = self.stages, list[Tensor]()
        for index in range(work.micro_batches):
            last = index == work.micro_batches - 1
            stage.units.begin_micro_batch(last=last)
            loss = ahead.pop() if ahead else stage.training_forward(work, index, None)
            if self.overlaps and not last:
                forward = functools.partial(stage.training_forward, work, index + 1, None)
                ahead.append(stage.overlap(forward, loss.backward, stage))
            else:
                loss.backward()
            del loss  # and with it the graph's nodes
            work.after_backward(stage.module.span, index)

    def _stage_shards(self) -> list[ParameterShard]:
        return [shard for stage in self.stages for shard in stage.shards]

    def free_sharded_gradients(self) -> None:
        """Drop FSDP's gradients, because it accumulates into any that it finds."""
        for shard in (*self.vision_shards, *self._stage_shards()):
            if isinstance(shard.parameter, DTensor):
                shard.parameter.grad = None

    @contextlib.contextmanager
    def _working_weights(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for stage in self.stages:
                stack.enter_context(stage.resident.in_use())
            yield

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """Prepare for calls to `forward`. They run eagerly, as too few to repay a compile."""
        if self.tied is not None:
            self.tied.share_weights()
        stance = torch.compiler.set_stance if self.compiled else contextlib.nullcontext
        with torch.no_grad(), self._working_weights(), stance("force_eager"):
            yield
        for stage in self.stages:
            stage.units.reshard_all()

    def forward(self, batch: MicroBatch) -> Tensor | None:
        """Return the local term of the loss, or with no labels the local logits.

        A rank without the head returns None.
        """
        if self.pipeline is not None:
            return self.pipeline.forward(batch)
        if not self.stages:
            return None
        return self.stages[0].module(batch.tokens, batch.context, batch.labels)
