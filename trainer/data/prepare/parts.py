"""Divides the inputs into parts, which are the unit of work of a task.

The parts depend only on the inputs' names and sizes and on the options, and never on the number
of tasks. A shard ends where its part does, in one process too. So a task writes final shards, and
all tasks together write the bytes that one process would.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshmoe.trainer.data.prepare.inputs import InputFile, is_named_compressed, named_format
from meshmoe.trainer.data.prepare.options import Options
from meshmoe.trainer.data.prepare.slices import Slice

_MIN_DEFAULT_PART_BYTES = 1 << 22


@dataclass(frozen=True)
class Part:
    """Consecutive small files, or a slice of a large one, or both."""

    index: int
    inputs: list[tuple[InputFile, Slice]]


class Task(NamedTuple):
    """One of several processes that prepare a corpus together, numbered from 0."""

    number: int
    total: int

    def select(self, parts: Sequence[Part]) -> Sequence[Part]:
        """Return this task's parts, which are consecutive."""
        start, stop = (-(-n * len(parts) // self.total) for n in (self.number, self.number + 1))
        return parts[start:stop]


def tasks_of(selected: Sequence[Part], parts: Sequence[Part], total: int) -> list[int]:
    """Return the numbers of the tasks to which the `selected` parts belong."""
    return sorted({part.index * total // len(parts) for part in selected})


def plan_parts(files: Sequence[InputFile], options: Options) -> list[Part]:
    """Slice the large files and group the small ones, into parts of at least the part size."""
    part_size = options.part_size or default_part_size(sum(file.size for file in files))
    parts: list[Part] = []
    filled = part_size
    for file in files:
        count = _count_slices(file, options, part_size)
        for index in range(count):
            if filled >= part_size:
                parts.append(Part(len(parts), []))
                filled = 0
            portion = Slice(file.size, index, count)
            parts[-1].inputs.append((file, portion))
            filled += portion.size
    return parts


def default_part_size(total_bytes: int) -> int:
    """Return a power of two near the geometric mean of the inputs' size and 1 MiB.

    More input then gives both more parts for tasks and larger shards: 100 MB makes a dozen parts,
    and 4 TB about two thousand.
    """
    return max(_MIN_DEFAULT_PART_BYTES, 1 << (total_bytes.bit_length() + 20) // 2)


def _count_slices(file: InputFile, options: Options, part_size: int) -> int:
    """Return how many slices a file has. Only its name is known, as planning opens no file."""
    count = max(1, file.size // part_size)
    if file.stream is not None:
        return min(count, file.stream.num_shards)
    file_format = options.format or named_format(file.path)
    is_sequential = (
        is_named_compressed(file.path)
        or file_format in ("csv", "tsv")  # a line break may be inside a quoted cell
        or (file_format == "text" and options.split != "line")
    )
    return 1 if is_sequential else count
