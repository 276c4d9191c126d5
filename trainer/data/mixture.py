"""Deals a run's samples out to its sources. Whose turn it is follows from the number alone."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from meshmoe.trainer.data.samples import Rows, Samples


def dealt(total: int, weights: Sequence[Fraction]) -> list[int]:
    """How many of the first `total` samples each source has had, within about one of its share.

    The two halves of the sources split them by rounding, and so on down. One more sample so raises
    exactly one count by one.
    """
    if len(weights) == 1 or not total:
        return [total] + [0] * (len(weights) - 1)
    half = len(weights) // 2
    (first,) = _had_by_first_half([total], weights)
    return dealt(first, weights[:half]) + dealt(total - first, weights[half:])


def _had_by_first_half(totals: Iterable[int], weights: Sequence[Fraction]) -> list[int]:
    top, bottom = Fraction(sum(weights[: len(weights) // 2]), sum(weights)).as_integer_ratio()
    return [(2 * total * top + bottom) // (2 * bottom) for total in totals]


@dataclass(frozen=True)
class Mixture:
    sources: Mapping[str, Samples]
    weights: Mapping[str, float]
    # By source, what it has read beyond its deal: under earlier weights, or beside other sources.
    leads: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def shares(self) -> dict[str, Fraction]:
        """In the order of the names, so that the order in a config changes nothing."""
        exact = {name: Fraction(str(self.weights[name])) for name in sorted(self.sources)}
        return {name: weight / sum(exact.values()) for name, weight in exact.items()}

    def __len__(self) -> int:
        return sum(len(samples) for name, samples in self.sources.items() if self.weights[name])

    def led_by(self, leads: Mapping[str, int]) -> "Mixture":
        return replace(self, leads=leads)

    def counts(self, total: int) -> dict[str, int]:
        """What each source has read before the run's sample number `total`."""
        deal = zip(self.shares, dealt(total, list(self.shares.values())), strict=True)
        return {name: count + self.leads.get(name, 0) for name, count in deal}

    def drawn(self, numbers: np.ndarray, seed: int | None, vocabulary: int) -> Rows:
        """`numbers` are consecutive."""
        first = int(numbers[0])
        before, after = self.counts(first), self.counts(first + len(numbers))
        parts = [
            self.sources[name].drawn(np.arange(count, after[name]), seed, vocabulary)
            for name, count in before.items()
        ]
        order = _order(first, len(numbers), list(self.shares.values()))
        return Rows(*(np.concatenate(columns)[order] for columns in zip(*parts, strict=True)))


def _order(first: int, count: int, weights: Sequence[Fraction]) -> np.ndarray:
    """For each of these samples, its place when they are sorted by source."""
    if len(weights) == 1 or not count:
        return np.arange(count)
    half = len(weights) // 2
    had = _had_by_first_half(range(first, first + count + 1), weights)
    in_first, taken = np.diff(had) > 0, had[-1] - had[0]
    order = np.empty(count, np.int64)
    order[in_first] = _order(had[0], taken, weights[:half])
    order[~in_first] = taken + _order(first - had[0], count - taken, weights[half:])
    return order
