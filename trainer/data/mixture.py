"""Blends several sources by weight, and tracks a run's position in the blend.

Which source supplies sample i follows from i and the weights by exact arithmetic. The sources are
split into two halves, the first half gets its proportion of the first i samples rounded to the
nearest integer, and each half is split again in the same way. One more sample then raises exactly
one source's count by one. So no blending index is built, and one count for each source is all the
data state that a checkpoint holds.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from meshmoe.trainer.config.batch_sizes import BatchSizes
from meshmoe.trainer.data.images import ImageRef
from meshmoe.trainer.data.samples import Rows, Samples, sample_order

Ranges = Sequence[tuple[int, int]]  # of steps, each with its first and its last


@dataclass(frozen=True)
class Mixture:
    """The training samples of all sources, interleaved by weight."""

    sources: Mapping[str, Samples]
    weights: Mapping[str, float]
    # By source: the samples it has really supplied, minus those that these weights imply. This is
    # not zero after a resume with other weights or other sources.
    source_offsets: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def proportions(self) -> dict[str, Fraction]:
        """The normalised weights, sorted by name so that their order in a config has no effect."""
        exact = {name: Fraction(str(self.weights[name])) for name in sorted(self.sources)}
        return {name: weight / sum(exact.values()) for name, weight in exact.items()}

    def __len__(self) -> int:
        return sum(len(samples) for name, samples in self.sources.items() if self.weights[name])

    def with_offsets(self, source_offsets: Mapping[str, int]) -> "Mixture":
        """Return this mixture as a resumed run continues it."""
        return replace(self, source_offsets=source_offsets)

    def counts(self, total: int) -> dict[str, int]:
        """Return how many samples each source has supplied before the run's sample `total`."""
        counts = _apportion(total, list(self.proportions.values()))
        return {
            name: count + self.source_offsets.get(name, 0)
            for name, count in zip(self.proportions, counts, strict=True)
        }

    def draw(self, positions: np.ndarray, seed: int | None, vocabulary: int) -> Rows:
        """Read the run's samples at these positions, which must be consecutive."""
        drawn, order = self._by_source(positions)
        by_source = [samples.draw(local, seed, vocabulary) for samples, local in drawn]
        return Rows(*(np.concatenate(arrays)[order] for arrays in zip(*by_source, strict=True)))

    def prefetch(self, positions: np.ndarray, seed: int | None) -> None:
        """Start to fetch what `draw` reads from remote sources."""
        for samples, local in self._by_source(positions)[0]:
            samples.prefetch(sample_order(local, len(samples), seed))

    def draw_images(self, positions: np.ndarray, seed: int | None) -> list[ImageRef]:
        """Return the images in the rows of `draw`, by row and position, without reading them."""
        drawn, order = self._by_source(positions)
        rows, images = np.argsort(order).tolist(), list[ImageRef]()
        for samples, local in drawn:
            found = samples.draw_images(local, seed)
            images += (ImageRef(rows[image.row], *image[1:]) for image in found)
            rows = rows[len(local) :]
        return sorted(images, key=lambda image: image.row)

    def _by_source(
        self, positions: np.ndarray
    ) -> tuple[list[tuple[Samples, np.ndarray]], np.ndarray]:
        """Return each source with the positions that it supplies, and their interleaved order."""
        first = int(positions[0])
        before, after = self.counts(first), self.counts(first + len(positions))
        drawn = [(self.sources[name], np.arange(before[name], after[name])) for name in before]
        return drawn, _interleave(first, len(positions), list(self.proportions.values()))


def _apportion(total: int, weights: Sequence[Fraction]) -> list[int]:
    """Divide the first `total` samples among the sources, each within about one of its quota."""
    if len(weights) == 1 or not total:
        return [total] + [0] * (len(weights) - 1)
    half = len(weights) // 2
    (count,) = _first_half_counts([total], weights)
    return _apportion(count, weights[:half]) + _apportion(total - count, weights[half:])


def _first_half_counts(totals: Iterable[int], weights: Sequence[Fraction]) -> list[int]:
    """Return, for each total, how many samples come from the first half of the sources."""
    proportion = Fraction(sum(weights[: len(weights) // 2]), sum(weights))
    numerator, denominator = proportion.as_integer_ratio()
    return [(2 * total * numerator + denominator) // (2 * denominator) for total in totals]


def _interleave(first: int, count: int, weights: Sequence[Fraction]) -> np.ndarray:
    """Return, for `count` samples from `first` on, each one's index when grouped by source."""
    if len(weights) == 1 or not count:
        return np.arange(count)
    half = len(weights) // 2
    counts = _first_half_counts(range(first, first + count + 1), weights)
    in_first_half, taken = np.diff(counts) > 0, counts[-1] - counts[0]
    order = np.empty(count, np.int64)
    order[in_first_half] = _interleave(counts[0], taken, weights[:half])
    order[~in_first_half] = taken + _interleave(first - counts[0], count - taken, weights[half:])
    return order


@dataclass(frozen=True)
class Position:
    """Where in the data a run starts or resumes. Every later batch follows from it."""

    step: int = 0  # the last completed step
    samples: int = 0  # consumed or skipped so far
    skips: Ranges = ()  # the part of `data.skip_steps` that is still ahead
    source_offsets: Mapping[str, int] = field(default_factory=dict)  # see `Mixture`
    # The counts of sources that have left the mixture, by fingerprint, in case they come back.
    former: Mapping[str, int] = field(default_factory=dict)
    # The tail of each source that no run in this checkpoint's history has trained on.
    unseen_fraction: float = 1.0
    # The samples trained on, minus those that the batch sizes imply: a branch may change the ramp.
    ramp_offset: int = 0

    def first_sample(self, step: int, sizes: BatchSizes) -> int:
        """Return the position of the first sample of a later step's global batch."""
        skipped = sum(sizes.samples_in(first, last) for first, last in self.skips if first <= step)
        return self.samples + sizes.samples_in(self.step + 1, step - 1) + skipped

    def samples_after(self, step: int, sizes: BatchSizes) -> int:
        """Return how many samples have been consumed or skipped by the end of a later step."""
        return self.first_sample(step, sizes) + sizes.at(step)

    def skipping(self, wanted: Ranges, earlier: Ranges, sizes: BatchSizes) -> "Position":
        """Add what is left of the `wanted` skips, in a run that had `earlier` so far.

        What is left of a range that has begun is skipped at once.
        """
        applied, samples = dict(earlier), self.samples
        for first, last in wanted:
            # If the range has been applied already, only its extension since then is left.
            covered_until = applied.get(first, self.step)
            if first <= self.step and last > covered_until:
                samples += sizes.samples_in(covered_until + 1, last)
        ahead = [(first, last) for first, last in wanted if first > self.step]
        return replace(self, samples=samples, skips=ahead)
