"""Samples the sizes of a run's images, and runs the trainer's balancer on them."""

import functools
import itertools
from dataclasses import replace

import numpy as np

from meshmoe.models.flops import image_flops
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.vision_plan import VisionPlanConfig
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.data.images import ImageRef
from meshmoe.trainer.planner.cost.profile import ImageLoad

_MOST_STEPS, _SAMPLED_ROWS = 8, 2048
# So many images a rank balance well. With more, each one scheduled stands for several.
_IMAGES_A_RANK = 32


def sample_images(config: RunConfig, corpus: Corpus | None) -> "SampledImages | None":
    """Return the images of the run's first global batches, or None if it trains on no image."""
    if corpus is None or not corpus.trains_on_images:
        return None
    batch, seed = config.train.global_batch_size, config.seed if config.data.shuffle else None
    firsts = batch * np.arange(min(_MOST_STEPS, max(1, _SAMPLED_ROWS // batch)))
    steps = [corpus.train.draw_images(first + np.arange(batch), seed) for first in firsts]
    largest = max(int(one.image_grids().prod(1).max(initial=0)) for one in corpus.all_samples())
    return SampledImages(config, steps, largest)


class SampledImages:
    """The `ImageProfile` of a few global batches."""

    def __init__(self, config: RunConfig, steps: list[list[ImageRef]], largest: int) -> None:
        self._config, self.steps, self.largest = config, steps, largest
        self._rows = [np.array([image.row for image in step], np.int64) for step in steps]
        self._patches = [
            np.array([image.grid[0] * image.grid[1] for image in step], np.int64) for step in steps
        ]
        self.count = sum(map(len, steps)) / len(steps)
        self.patches = sum(int(one.sum()) for one in self._patches) / len(steps)
        sizes = np.concatenate(self._patches).tolist()
        self.flops = sum(image_flops(config.model, size) for size in sizes) / len(steps)
        self._busiest = functools.cache(self._schedule)
        self._most_by_rows = functools.cache(self._most_patches)
        self._largest_by_wave = functools.cache(self._wave_maxima)

    def busiest(self, ranks: int) -> ImageLoad:
        return self._busiest(ranks)

    def most_patches(self, rows: int) -> int:
        return self._most_by_rows(rows)

    def largest_in_wave(self, micro_batch_size: int, micro_batches: int) -> float:
        return self._largest_by_wave(micro_batch_size, micro_batches)

    def _schedule(self, ranks: int) -> ImageLoad:
        from meshmoe.trainer.parallel.vision.schedule import schedule  # it imports torch

        plan = VisionPlanConfig("dist_train", ranks, balance=self._config.vision_plan.balance)
        config = replace(self._config, vision_plan=plan)
        job = Job(config, Layout(), "cpu", "fp32", 1, config.train.global_batch_size, True)
        loads, most_patches = [], 0
        stride = max(1, int(self.count / ranks / _IMAGES_A_RANK)) if plan.balance else 1
        for images, patches in zip(self.steps, self._patches, strict=True):
            kept = patches.argsort(kind="stable")[stride // 2 :: stride]
            planned = schedule([images[index] for index in kept], job, streamed=False)
            (wave,) = planned.waves
            by_rank = [patches[kept[list(itertools.chain(*own))]] for own in wave.passes]
            own, flops = by_rank[planned.flops.argmax()], planned.flops
            loads.append((len(own), own.sum(), (own**2).sum(), flops.max(), flops.mean()))
            most_patches = max(most_patches, *(stride * int(one.sum()) for one in by_rank))
        count, total, pairs, most, mean = (stride * np.array(loads, float).mean(0)).tolist()
        return ImageLoad(count, total, pairs, most_patches, most / mean if mean else 1)

    def _most_patches(self, rows: int) -> int:
        steps = zip(self._rows, self._patches, strict=True)
        return int(max(np.bincount(row // rows, size, 1).max() for row, size in steps))

    def _wave_maxima(self, micro_batch_size: int, micro_batches: int) -> float:
        maxima = np.zeros((len(self.steps), micro_batches), np.int64)
        for step, rows, patches in zip(maxima, self._rows, self._patches, strict=True):
            np.maximum.at(step, rows // micro_batch_size % micro_batches, patches)
        return float(maxima.mean())
