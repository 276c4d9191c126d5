"""Packs conversations into sequences by first-fit decreasing.

The algorithm works on the histogram of lengths, as in Krell et al. (2021), "Efficient Sequence
Packing without Cross-contamination". It fills one pack, repeats that combination of lengths for as
long as the histogram allows, and so takes a time that does not grow with the corpus.
"""

import bisect
import itertools
from collections.abc import Mapping


class Packing:
    """An assignment of conversations to packs of `capacity` tokens.

    A conversation is identified by its index when all are sorted by length, shortest first.
    """

    def __init__(self, histogram: Mapping[int, int], capacity: int, *, pairs: bool = False) -> None:
        """`histogram` says how many conversations, or preference `pairs`, have each length."""
        self._noun = "pairs" if pairs else "conversations"
        lengths = sorted(length for length in histogram if 0 < length <= capacity)
        self.capacity, self.longest = capacity, max(histogram, default=0)
        self.too_long = sum(count for length, count in histogram.items() if length > capacity)
        self.conversations = sum(histogram[length] for length in lengths)
        self.tokens = sum(length * histogram[length] for length in lengths)
        self.packs = 0
        # A group is a run of packs with the same combination of lengths. For each length, it holds
        # the index of its first conversation, and how many go in each pack.
        self._groups: list[list[tuple[int, int]]] = []
        self._group_starts: list[int] = []  # each group's first pack

        remaining = {length: histogram[length] for length in lengths}
        first_indices = itertools.accumulate(remaining.values(), initial=histogram.get(0, 0))
        next_index = dict(zip(lengths, first_indices, strict=False))
        while lengths:
            pack = _fill_pack(lengths, remaining, capacity)
            repeats = min(remaining[length] // count for length, count in pack.items())
            self._groups.append([(next_index[length], count) for length, count in pack.items()])
            self._group_starts.append(self.packs)
            self.packs += repeats
            for length, count in pack.items():
                next_index[length] += count * repeats
                remaining[length] -= count * repeats
                if not remaining[length]:
                    del lengths[bisect.bisect_left(lengths, length)]

    def members(self, pack: int) -> list[int]:
        """Return the indices of the conversations in a pack, longest first."""
        group = bisect.bisect_right(self._group_starts, pack) - 1
        repeat = pack - self._group_starts[group]
        return [
            first + repeat * count + n for first, count in self._groups[group] for n in range(count)
        ]

    def __str__(self) -> str:
        fill = self.tokens / max(1, self.packs * self.capacity)
        longest = f" (the longest has {self.longest:,} tokens)" if self.too_long else ""
        return (
            f"{self.conversations:,} {self._noun} in {self.packs:,} packs of {self.capacity}, "
            f"{fill:.1%} full; {self.too_long:,} too long and left out{longest}"
        )


def _fill_pack(lengths: list[int], remaining: Mapping[int, int], space: int) -> dict[int, int]:
    """Fill one pack greedily from the sorted `lengths`, and return how many of each it takes."""
    pack: dict[int, int] = {}
    index = len(lengths)
    while True:
        index = bisect.bisect_right(lengths, space, hi=index) - 1  # the next longest that fits
        if index < 0:
            return pack
        length = lengths[index]
        pack[length] = min(remaining[length], space // length)
        space -= pack[length] * length
