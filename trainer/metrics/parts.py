"""The time and the imbalance of each part of a vision-language model: encoder and decoder."""

from typing import NamedTuple

import torch
import torch.distributed as dist

from meshmoe.trainer.parallel.model import ShardedModel
from meshmoe.trainer.parallel.stopwatch import Stopwatch
from meshmoe.trainer.parallel.vision.encoder import LoadedImages


class Work(NamedTuple):
    """An amount of work on a part's ranks."""

    busiest: float
    mean: float

    @staticmethod
    def of(by_rank: list[float]) -> "Work":
        return Work(max(by_rank), sum(by_rank) / len(by_rank))

    @property
    def imbalance(self) -> float:
        return self.busiest / self.mean if self.mean else 1.0


class PartTotals(NamedTuple):
    """What each part did in one step."""

    images: int
    model_flops: int  # of the encoder on all ranks, forward and backward, for MFU
    vision_flops: Work  # of a data-parallel rank's forward passes
    vision_seconds: Work
    decoder_seconds: Work

    def metrics(self) -> dict[str, float]:
        """Return the entries of a row of metrics."""
        return {
            "images": self.images,
            "vision_seconds": self.vision_seconds.busiest,
            "vision_imbalance": self.vision_seconds.imbalance,
            "vision_flops_imbalance": self.vision_flops.imbalance,
            "decoder_seconds": self.decoder_seconds.busiest,
            "decoder_imbalance": self.decoder_seconds.imbalance,
        }


class PendingParts:
    """A step's `PartTotals`, while the device may still be at work. It keeps no image alive."""

    def __init__(self, model: ShardedModel, images: LoadedImages, decoder: Stopwatch) -> None:
        assert model.vision is not None
        self._model, self._vision, self._stopwatches = (
            model,
            model.vision,
            (images.stopwatch, decoder),
        )
        self._images, self._flops = len(images.schedule.images), images.schedule.flops

    def read(self) -> PartTotals:
        """Gather the ranks' times, once the device has finished the step. This is a collective."""
        meshes, encoder = self._model.meshes, self._vision
        seconds = torch.zeros(2, dist.get_world_size())
        seconds[:, dist.get_rank()] = torch.tensor([one.seconds() for one in self._stopwatches])
        dist.all_reduce(seconds := seconds.to(meshes.device))
        vision, decoder = seconds.tolist()
        return PartTotals(
            self._images,
            int(self._flops.sum(dtype=float) * encoder.flops_factor),
            Work.of(self._flops.tolist()),
            Work.of(vision[-encoder.meshes.layout.world_size :]),
            Work.of(decoder[: meshes.layout.world_size]),
        )


class PartSums:
    """Sums the steps' `PartTotals`, for the lines with which a run ends."""

    def __init__(self) -> None:
        self._steps = 0
        self._sums: dict[str, Work] = {}

    def add(self, totals: PartTotals) -> None:
        self._steps += 1
        for name in ("vision_flops", "vision_seconds", "decoder_seconds"):
            before, work = self._sums.get(name, Work(0, 0)), getattr(totals, name)
            self._sums[name] = Work(before.busiest + work.busiest, before.mean + work.mean)

    def lines(self, ranks: dict[str, str]) -> list[str]:
        """Describe each part's mean step, or nothing if the model has one part."""
        if not self._steps:
            return []

        def describe(label: str) -> str:
            work = self._sums[f"{label}_seconds"]
            seconds = f"{work.busiest / self._steps:.3g} s a step"
            return f"{label:<8} {ranks[label]}: {seconds}, imbalance {work.imbalance:.2f}"

        by_flops = f" ({self._sums['vision_flops'].imbalance:.2f} in FLOPs)"
        return [describe("vision") + by_flops, describe("decoder")]
