"""First-fit decreasing, worked on the counts of each length, so that millions take no longer."""

import bisect
import itertools
from collections import Counter
from collections.abc import Mapping


class Packing:
    """Conversations go by their rank in the order of length, from the shortest."""

    def __init__(self, counts: Mapping[int, int], room: int) -> None:
        """`counts` says how many conversations have each length."""
        lengths = sorted(length for length in counts if 0 < length <= room)
        self.room, self.longest = room, max(counts, default=0)
        self.too_long = sum(count for length, count in counts.items() if length > room)
        self.conversations = sum(counts[length] for length in lengths)
        self.tokens = sum(length * counts[length] for length in lengths)
        self.packs = 0
        # A run of packs that have the same lengths: for each length, its first rank and how many.
        self._runs: list[list[tuple[int, int]]] = []
        self._first_packs: list[int] = []

        left = {length: counts[length] for length in lengths}
        firsts = itertools.accumulate(left.values(), initial=counts.get(0, 0))
        ranks = dict(zip(lengths, firsts, strict=False))
        while lengths:
            pack = _fullest(lengths, left, room)
            repeats = min(left[length] // times for length, times in pack.items())
            self._runs.append([(ranks[length], times) for length, times in pack.items()])
            self._first_packs.append(self.packs)
            self.packs += repeats
            for length, times in pack.items():
                ranks[length] += times * repeats
                left[length] -= times * repeats
                if not left[length]:
                    del lengths[bisect.bisect_left(lengths, length)]

    def members(self, pack: int) -> list[int]:
        run = bisect.bisect_right(self._first_packs, pack) - 1
        repeat = pack - self._first_packs[run]
        return [
            first + repeat * times + n for first, times in self._runs[run] for n in range(times)
        ]

    def __str__(self) -> str:
        full = self.tokens / max(1, self.packs * self.room)
        longest = f" (the longest has {self.longest:,} tokens)" * bool(self.too_long)
        return (
            f"{self.conversations:,} conversations in {self.packs:,} packs of {self.room}, "
            f"{full:.1%} full; {self.too_long:,} too long and left out{longest}"
        )


def _fullest(lengths: list[int], left: Mapping[int, int], room: int) -> Counter[int]:
    pack, end = Counter[int](), len(lengths)
    while end := bisect.bisect_right(lengths, room, hi=end):
        length = lengths[end := end - 1]
        pack[length] = min(left[length], room // length)
        room -= pack[length] * length
    return pack
