"""The global batch size of each step under `train.batch_size_ramp`, and the samples they sum to."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class BatchSizes:
    """A run's global batch sizes. Steps count from 1."""

    final: int
    ramp: Sequence[Sequence[int]] = ()  # pairs of a last step and a size, by rising step

    @property
    def distinct(self) -> list[int]:
        """Every size, in ascending order."""
        return sorted({self.final, *(size for _, size in self.ramp)})

    def at(self, step: int) -> int:
        """Return the size of a step."""
        return next((size for last, size in self.ramp if step <= last), self.final)

    def samples(self, steps: int) -> int:
        """Return how many samples the first `steps` steps take."""
        total = done = 0
        for last, size in self.ramp:
            end = min(last, steps)
            total, done = total + (end - done) * size, end
        return total + (steps - done) * self.final

    def samples_in(self, first: int, last: int) -> int:
        """Return how many samples the steps from `first` to `last` take, both included."""
        return self.samples(last) - self.samples(first - 1)

    def steps_within(self, samples: int) -> int:
        """Return how many of the first steps fit in this many samples."""
        done = 0
        for last, size in self.ramp:
            if samples < (last - done) * size:
                return done + samples // size
            samples, done = samples - (last - done) * size, last
        return done + samples // self.final

    def full_steps(self, steps: int, offset: int = 0) -> float:
        """Return the first steps' samples plus `offset`, in batches of the final size.

        This is the clock of the learning-rate schedule. Without a ramp, it is `steps`.
        """
        return (self.samples(steps) + offset) / self.final
