"""Numbered samples of one source: windows of running text, or packs of whole conversations."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meshmoe.trainer.data.order import sample_order
from meshmoe.trainer.data.packing import Packing
from meshmoe.trainer.data.tokens import Tokens, require_known_ids


class Rows(NamedTuple):
    """Each is [n, S + 1]: a place's label is the next place's id."""

    ids: np.ndarray
    labelled: np.ndarray  # whether this token is to be predicted
    real: np.ndarray  # false on padding
    starts: np.ndarray  # whether a document begins here, that may not see what is before it

    @classmethod
    def blank(cls, count: int, length: int) -> "Rows":
        shape = count, length + 1
        return cls(np.zeros(shape, np.int64), *np.zeros((3, *shape), bool))


@dataclass(eq=False)
class Samples(ABC):
    tokens: Tokens
    span: range  # of the tokens
    seq_length: int

    @property
    @abstractmethod
    def separates_documents(self) -> bool: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _fill(self, index: int, row: Rows) -> None: ...

    def read(self, indices: np.ndarray, vocabulary: int) -> Rows:
        rows = Rows.blank(len(indices), self.seq_length)
        for index, *row in zip(indices.tolist(), *rows, strict=True):
            self._fill(index, Rows(*row))
        lowest, highest = int(rows.ids.min(initial=0)), int(rows.ids.max(initial=0))
        require_known_ids(self.tokens.source, lowest, highest, vocabulary)
        return rows._replace(labelled=rows.labelled & ~rows.starts)

    def drawn(self, numbers: np.ndarray, seed: int | None, vocabulary: int) -> Rows:
        """The samples that a run takes at these turns."""
        return self.read(sample_order(numbers, len(self), seed), vocabulary)


@dataclass(eq=False)
class Windows(Samples):
    """Sample i is tokens i x S to i x S + S inclusive: S inputs and S labels."""

    masked: bool = False
    end_token: int | None = None  # ends a document, where the files do not say

    @property
    def separates_documents(self) -> bool:
        return self.masked

    def __len__(self) -> int:
        return max(0, len(self.span) - 1) // self.seq_length

    def _fill(self, index: int, row: Rows) -> None:
        start = self.span.start + index * self.seq_length
        stop = start + self.seq_length + 1
        row.ids[:], row.labelled[:], row.real[:] = self.tokens.ids(start, stop), True, True
        if self.masked:
            row.starts[self.tokens.starts(start, stop) - start] = True
        if self.end_token is not None:
            row.starts[1:] |= row.ids[:-1] == self.end_token


class Packs(Samples):
    """Conversations, whole and apart, and then padding."""

    separates_documents = True

    def __init__(
        self, tokens: Tokens, edges: np.ndarray, seq_length: int, truncate: bool = False
    ) -> None:
        """`edges` are where these conversations start, and where the last one ends."""
        super().__init__(tokens, range(edges[0], edges[-1]), seq_length)
        self._edges, lengths = edges, np.diff(edges)
        self.truncated = int((lengths > seq_length).sum()) if truncate else 0
        if truncate:
            lengths = np.minimum(lengths, seq_length)
        self._by_length = np.argsort(lengths, kind="stable")
        sizes, counts = np.unique(lengths, return_counts=True)
        self.packing = Packing(dict(zip(sizes.tolist(), counts.tolist(), strict=True)), seq_length)

    def __len__(self) -> int:
        return self.packing.packs

    def _fill(self, index: int, row: Rows) -> None:
        place = 0
        for conversation in self._by_length[self.packing.members(index)]:
            start, stop = self._edges[conversation : conversation + 2].tolist()
            stop = min(stop, start + self.seq_length)
            own = slice(place, place + stop - start)
            row.ids[own] = self.tokens.ids(start, stop)
            row.labelled[own] = self.tokens.labelled(start, stop)
            row.starts[place], place = True, own.stop
        row.real[:place] = row.starts[place] = True
