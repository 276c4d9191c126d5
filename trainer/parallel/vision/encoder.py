"""Runs the vision encoder on a global batch's images, around the decoder's passes.

FSDP gathers the encoder once before its passes, and reduces its gradients once after them. In
between, only the ranks that split a micro-batch communicate. So the data-parallel ranks may run
different numbers of micro-batches, or none, and no rank needs a dummy image to stay in step.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.profiler import record_function

from meshmoe.launch.watchdog import note_progress
from meshmoe.models.config import Span
from meshmoe.models.flops import encoder_flops_factor
from meshmoe.models.vision.images import ImageBatch, Placed
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.parallel.fsdp.resident import ResidentWeights
from meshmoe.trainer.parallel.fsdp.units import DTYPES, Units
from meshmoe.trainer.parallel.gradients import all_reduce_remaining
from meshmoe.trainer.parallel.mesh import Meshes
from meshmoe.trainer.parallel.placement import ParameterShard
from meshmoe.trainer.parallel.stopwatch import Stopwatch
from meshmoe.trainer.parallel.vision.exchange import Exchange, Features
from meshmoe.trainer.parallel.vision.routes import Route, Routes
from meshmoe.trainer.parallel.vision.schedule import Schedule, schedule


class StoredImage(Placed, Protocol):
    """An image of the global batch that has not been decoded yet."""

    def patches(self) -> np.ndarray: ...


@dataclass
class LoadedImages:
    """This rank's part in a global batch's images, on the device."""

    schedule: Schedule
    routes: list[Route]  # by wave
    batches: list[list[ImageBatch]]  # by wave: the encoder's micro-batches on this rank
    stopwatch: Stopwatch  # of those
    outputs: list[Tensor] | None = None  # by wave, once a frozen encoder has run


@dataclass(frozen=True)
class EncoderShard:
    """The encoder with its plan applied, on one of its ranks."""

    module: nn.Module
    units: Units
    resident: ResidentWeights
    shards: list[ParameterShard]


class ShardedEncoder:
    """The encoder as every rank sees it. A rank of the decoder alone has no `local` shard."""

    def __init__(
        self,
        job: Job,
        local: EncoderShard | None,
        meshes: Meshes,
        group: dist.ProcessGroup,
        routes: Routes,
        readers: Sequence[Span],
        backward_layers: int | None,
    ) -> None:
        """`group` has all ranks. `readers` are this rank's stages that take features.

        `backward_layers` is as in `Blueprint.vision_backward_layers`.
        """
        self.local, self.meshes, self.is_trained = local, meshes, backward_layers is not None
        self.flops_factor = encoder_flops_factor(
            job.config.model, backward_layers or 0, wgrads=not job.config.lora
        )
        self.shards = local.shards if local else []
        self._job, self._group, self._routes, self._readers = job, group, routes, readers
        self._dtype, self._plan = DTYPES[job.precision], job.config.vision_plan
        self._is_apart = self._plan.kind == "dist_train"

    def _schedule(
        self, images: Sequence[StoredImage], batch_size: int | None
    ) -> tuple[Schedule, list[list[list[int]]]]:
        """Return a global batch's schedule, and the images in each pass of this rank, by wave."""
        streamed = self._is_apart and self.is_trained and bool(images)
        job = self._job if batch_size is None else self._job.with_batch_size(batch_size)
        planned, rank = schedule(images, job, streamed=streamed), self.meshes["data"].rank
        return planned, [wave.passes[rank] if self.local else [] for wave in planned.waves]

    def local_images(self, images: Sequence[StoredImage], batch_size: int | None) -> list[int]:
        """Return the indices of those of a global batch's images that `load` decodes."""
        _, passes = self._schedule(images, batch_size)
        return [index for wave in passes for members in wave for index in members]

    def load(
        self,
        images: Sequence[StoredImage],
        move: Callable[[Tensor], Tensor],
        batch_size: int | None = None,
    ) -> LoadedImages:
        """Schedule a global batch's images, and decode this rank's. It does not communicate."""
        (planned, passes), ulysses = self._schedule(images, batch_size), self.meshes["ulysses"]
        own = [index for wave in passes for members in wave for index in members]
        with ThreadPoolExecutor(self._plan.num_workers, "decode") as pool:
            decoded = dict(zip(own, pool.map(lambda n: images[n].patches(), own), strict=True))

        def batch(members: list[int]) -> ImageBatch:
            patches = [torch.from_numpy(decoded[index]) for index in members]
            grids, merge = (
                [images[n].grid for n in members],
                self._job.config.model.vision.merge_size,
            )
            return ImageBatch(grids, patches, merge, ulysses.rank, ulysses.size).moved(move)

        routes = [self._routes.route(planned, wave, move) for wave in planned.waves]
        batches = [list(map(batch, wave)) for wave in passes]
        return LoadedImages(planned, routes, batches, Stopwatch(self.meshes.device))

    @torch.no_grad()
    def encode(self, images: LoadedImages) -> list[Tensor]:
        """Return this rank's output for each wave, with no gradient. A frozen encoder runs once."""
        if images.outputs is not None:
            return images.outputs
        with self._gathered(images):
            outputs = [
                self._concatenated([self._forward(batch, images) for batch in wave])
                for wave in images.batches
            ]
        if not self.is_trained:
            images.outputs = outputs
        return outputs

    def features(self, images: LoadedImages) -> Features:
        """Encode the images with no gradient, and send their features. This is a collective."""
        waves = zip(images.routes, self.encode(images), strict=True)
        exchanges = [(route, self._send(images, route, outputs)) for route, outputs in waves]
        if not self._readers:  # or this rank would run on through an evaluation, and keep its sends
            for _, exchange in exchanges:
                exchange.features(requires_grad=False)
        return Features(exchanges, self._readers)

    @contextlib.contextmanager
    def training(self, images: LoadedImages) -> Iterator[Features]:
        """Encode the images for the decoder's passes inside, and then backpropagate."""
        if not self.is_trained:
            yield self.features(images)
            return
        with self._gathered(images) as local:
            exchanges, outputs = self._forward_waves(images)
            if local and self._reshards:
                local.units.reshard_all()
            yield Features(exchanges, self._readers, requires_grad=True)
            for _, exchange in exchanges:
                exchange.return_gradients()
            if local and self._reshards:
                local.units.unshard_all()
            for (_, exchange), batches, saved in zip(
                exchanges, images.batches, outputs, strict=True
            ):
                self._backward(batches, saved, exchange.output_gradient(), images)
            if local and not any(images.batches):
                for weight in local.module.parameters():
                    if weight.requires_grad:
                        weight.grad = torch.zeros_like(weight)
        if local:
            dtype = DTYPES[self._job.config.fsdp_plan.reduce_dtype]
            all_reduce_remaining(local.shards, self.meshes, dtype)
        else:  # no rank has an image, or this one has no shards
            for shard in self.shards:
                if shard.parameter.requires_grad:
                    shard.zero_grad()

    @property
    def _reshards(self) -> bool:
        """Whether the gathered weights are freed while the decoder runs."""
        return not self._is_apart and self._job.config.parallel.keep_weights_gathered is False

    @contextlib.contextmanager
    def _gathered(self, images: LoadedImages) -> Iterator[EncoderShard | None]:
        """Gather the weights, and at the end reduce any gradients. Yield None if nothing runs."""
        if (local := self.local) is None or not images.schedule.images:
            yield None
            return
        reused = [] if self._reshards else local.shards  # a second all-gather needs the masters
        with local.resident.in_use(), local.units.reusing_masters(reused):
            local.units.begin_micro_batch(last=False, deferring=True)
            local.module(None, self._dtype)  # FSDP initialises itself in its root's first forward
            local.units.unshard_all()
            yield local
            local.units.finish_deferred(last=True)

    def _forward_waves(
        self, images: LoadedImages
    ) -> tuple[list[tuple[Route, Exchange]], list[list[Tensor]]]:
        """Run and send each wave. Only the outputs within the budget keep their activations."""
        budget, exchanges, outputs = self._plan.max_saved_patches, [], []
        assert budget != "auto"
        for route, batches in zip(images.routes, images.batches, strict=True):
            outputs.append(list[Tensor]())
            for batch in batches:
                saves = (patches := sum(batch.lengths)) <= budget
                if saves:
                    budget -= patches
                with torch.set_grad_enabled(saves):
                    outputs[-1].append(self._forward(batch, images))
            exchanges.append((route, self._send(images, route, self._concatenated(outputs[-1]))))
        return exchanges, outputs

    def _send(self, images: LoadedImages, route: Route, outputs: Tensor) -> Exchange:
        return Exchange(route, self._group if images.schedule.images else None, outputs)

    def _forward(self, batch: ImageBatch, images: LoadedImages) -> Tensor:
        assert self.local is not None
        with record_function("vision"), images.stopwatch.running():
            out = self.local.module(batch, self._dtype)
        note_progress()
        return out

    def _backward(
        self, batches: list[ImageBatch], outputs: list[Tensor], grad: Tensor, images: LoadedImages
    ) -> None:
        """Backpropagate a wave: first the saved micro-batches, which frees room for the others."""
        passes = list(zip(batches, outputs, grad.split([len(x) for x in outputs]), strict=True))
        for batch, saved, grad_output in sorted(passes, key=lambda one: not one[1].requires_grad):
            out = saved if saved.requires_grad else self._forward(batch, images)
            with record_function("vision"), images.stopwatch.running():
                out.backward(grad_output)
            note_progress()

    def _concatenated(self, outputs: list[Tensor]) -> Tensor:
        model = self._job.config.model
        shape = 0, model.vision.levels, model.hidden_size
        empty = torch.empty(shape, dtype=self._dtype, device=self.meshes.device)
        return torch.cat([empty, *(out.detach() for out in outputs)])
