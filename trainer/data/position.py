"""Where each step's batch starts. A global count a source is all the state that the data has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Ranges = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Position:
    step: int = 0  # the last one that is done
    samples: int = 0  # that had been read or passed over by its end
    skips: Ranges = ()  # those still ahead
    leads: Mapping[str, int] = field(default_factory=dict)  # see `Mixture`
    former: Mapping[str, int] = field(default_factory=dict)  # of dropped data, by fingerprint
    unseen_fraction: float = 1.0  # of each source's end, which a branch's parents held out too

    def first_sample(self, step: int, batch_size: int) -> int:
        passed_over = sum(last - first + 1 for first, last in self.skips if first <= step)
        return self.samples + (step - 1 - self.step + passed_over) * batch_size


def skips_ahead(wanted: Ranges, step: int, earlier: Ranges) -> Ranges:
    """What is left to skip after `step` of a run that was made with the `earlier` ranges."""
    passed_over, ahead = {first: last for first, last in earlier if first <= step}, []
    for first, last in wanted:
        # Of a range that has been applied, only what was added to it since.
        start, gone = max(first, step + 1), passed_over.get(first, max(first - 1, step))
        if last > gone:
            ahead.append((start, start + last - gone - 1))
    return ahead
