"""Indexes one source as fixed-length samples, and shuffles them.

Running text is sliced into `Windows`, and conversations are packed into `Packs`. The shuffle is a
pseudorandom permutation of each epoch that is computed for the positions asked for. Unlike
Megatron's shuffle index it is never stored, so a run starts at any step of any corpus at once.
"""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meshmoe.trainer.data.images import ImageRef
from meshmoe.trainer.data.packing import Packing
from meshmoe.trainer.data.tokens import Tokens, require_known_ids

_FEISTEL_ROUNDS = 6


class Rows(NamedTuple):
    """Samples on the host. Each array is `[B, S + 1]`, as a position's label is the next id."""

    ids: np.ndarray
    loss_mask: np.ndarray  # true on tokens that are to be predicted
    token_mask: np.ndarray  # true on tokens that are not padding
    starts: np.ndarray  # true where a document begins that must not attend to earlier tokens

    @classmethod
    def padding(cls, count: int, seq_length: int) -> "Rows":
        """Return `count` rows that hold nothing but padding."""
        shape = count, seq_length + 1
        return cls(np.zeros(shape, np.int64), *np.zeros((3, *shape), bool))


@dataclass(eq=False)
class Samples(ABC):
    """A map-style dataset over a range of one source's tokens."""

    tokens: Tokens
    span: range  # of token offsets
    seq_length: int

    @property
    @abstractmethod
    def separates_documents(self) -> bool:
        """Whether attention and positions restart at each document in a row."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _fill(self, index: int, row: Rows) -> None:
        """Write sample `index` into a row of padding, whose arrays are `[S + 1]`."""

    @abstractmethod
    def _prefetch(self, index: int) -> None:
        """Start to fetch all that `_fill` reads for a sample."""

    def prefetch(self, indices: np.ndarray) -> None:
        """Start to fetch the samples with these indices, if they are remote."""
        if self.tokens.cache:
            for index in indices.tolist():
                self._prefetch(index)

    def read(self, indices: np.ndarray, vocabulary: int) -> Rows:
        """Read the samples with these indices, and check their ids against the vocabulary size."""
        self.prefetch(indices)
        rows = Rows.padding(len(indices), self.seq_length)
        for index, *row in zip(indices.tolist(), *rows, strict=True):
            self._fill(index, Rows(*row))
        lowest, highest = int(rows.ids.min(initial=0)), int(rows.ids.max(initial=0))
        require_known_ids(self.tokens.source, lowest, highest, vocabulary)
        # A document's first token would be predicted from the document before it.
        return rows._replace(loss_mask=rows.loss_mask & ~rows.starts)

    def draw(self, positions: np.ndarray, seed: int | None, vocabulary: int) -> Rows:
        """Read the samples at these positions of the shuffled order, which runs over all epochs."""
        return self.read(sample_order(positions, len(self), seed), vocabulary)

    def images(self, indices: np.ndarray) -> list[ImageRef]:
        """Return the images in the rows of `read`, by row and position, without reading them."""
        return []

    def draw_images(self, positions: np.ndarray, seed: int | None) -> list[ImageRef]:
        """Return the images in the rows of `draw`, by row and position, without reading them."""
        if self.tokens.images is None:
            return []
        return self.images(sample_order(positions, len(self), seed))

    def image_grids(self) -> np.ndarray:
        """Return the rows and columns of patches of every image in the samples, as `[N, 2]`."""
        return np.zeros((0, 2), np.int64)


@dataclass(eq=False)
class Windows(Samples):
    """Running text. Sample i is tokens `i * S` to `i * S + S` inclusive: S inputs and S labels."""

    mask_documents: bool = False
    end_token: int | None = None  # ends a document, for files that store no boundaries

    @property
    def separates_documents(self) -> bool:
        return self.mask_documents

    def __len__(self) -> int:
        return max(0, len(self.span) - 1) // self.seq_length

    def _prefetch(self, index: int) -> None:
        start = self.span.start + index * self.seq_length
        self.tokens.prefetch(start, start + self.seq_length + 1, starts=self.mask_documents)

    def _fill(self, index: int, row: Rows) -> None:
        start = self.span.start + index * self.seq_length
        stop = start + self.seq_length + 1
        row.ids[:] = self.tokens.ids(start, stop)
        row.loss_mask[:] = row.token_mask[:] = True
        if self.mask_documents:
            row.starts[self.tokens.starts(start, stop) - start] = True
        if self.end_token is not None:
            row.starts[1:] |= row.ids[:-1] == self.end_token


class Packs(Samples):
    """Packed conversations. A sample is a few unsplit conversations or pairs, and then padding."""

    separates_documents = True

    def __init__(
        self, tokens: Tokens, offsets: np.ndarray, seq_length: int, truncate: bool = False
    ) -> None:
        """`offsets` are where the conversations start, followed by where the last one ends."""
        super().__init__(tokens, range(offsets[0], offsets[-1]), seq_length)
        self._offsets, self._truncate = offsets, truncate
        lengths = np.diff(offsets)
        self.truncated = 0
        if truncate:
            self.truncated = int((lengths > seq_length).sum())
            lengths = self._spans(np.arange(len(lengths)))[1] - offsets[:-1]
        self._by_length = np.argsort(lengths, kind="stable")
        sizes, counts = np.unique(lengths, return_counts=True)
        histogram = dict(zip(sizes.tolist(), counts.tolist(), strict=True))
        self.packing = Packing(histogram, seq_length, pairs=tokens.has_pairs)

    def __len__(self) -> int:
        return self.packing.packs

    def _spans(self, conversations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where conversations start and stop. Truncation never ends one inside an image."""
        starts, stops = self._offsets[conversations], self._offsets[conversations + 1]
        if self._truncate:
            stops = np.minimum(stops, starts + self.seq_length)
            if self.tokens.images is not None:
                stops = np.maximum(starts, self.tokens.images.outside_images(stops))
        return starts, stops

    def images(self, indices: np.ndarray) -> list[ImageRef]:
        store = self.tokens.images
        if store is None or not len(indices):
            return []
        packs = [self.packing.members(index) for index in indices.tolist()]
        starts, stops = self._spans(self._by_length[list(itertools.chain.from_iterable(packs))])
        # Each conversation's row, and its position in that row.
        rows = np.repeat(np.arange(len(packs)), list(map(len, packs)))
        tokens_before = (stops - starts).cumsum() - (stops - starts)
        positions = tokens_before - tokens_before[rows.searchsorted(rows)]
        numbers, owners = store.within(starts, stops)
        image_starts = store.starts[numbers] - starts[owners] + positions[owners]
        table = np.column_stack([rows[owners], image_starts, store.grids(numbers), numbers])
        return [
            ImageRef(row, start, (height, width), store, number)
            for row, start, height, width, number in table.tolist()
        ]

    def image_grids(self) -> np.ndarray:
        store = self.tokens.images
        if store is None:
            return super().image_grids()
        starts, stops = self._spans(np.arange(len(self._by_length)))
        fits = stops - starts <= self.seq_length
        return store.grids(store.within(starts[fits], stops[fits])[0])

    def _members(self, index: int) -> Iterator[tuple[int, int]]:
        """Yield where each conversation of a pack starts and stops."""
        starts, stops = self._spans(self._by_length[self.packing.members(index)])
        return zip(starts.tolist(), stops.tolist(), strict=True)

    def _prefetch(self, index: int) -> None:
        for start, stop in self._members(index):
            self.tokens.prefetch(start, stop, mask=True, starts=self.tokens.has_pairs)

    def _fill(self, index: int, row: Rows) -> None:
        filled = 0
        for start, stop in self._members(index):
            target = slice(filled, filled + stop - start)
            row.ids[target] = self.tokens.ids(start, stop)
            row.loss_mask[target] = self.tokens.loss_mask(start, stop)
            row.starts[filled] = True
            if self.tokens.has_pairs:  # the rejected conversation is a document of its own
                row.starts[filled + self.tokens.starts(start, stop) - start] = True
            filled = target.stop
        row.token_mask[:filled] = True
        row.starts[filled] = True  # the padding is a document of its own


def sample_order(positions: np.ndarray, size: int, seed: int | None) -> np.ndarray:
    """Return which of `size` samples the run takes at each position. No seed means no shuffle."""
    epochs, indices = np.divmod(positions, size)
    if seed is not None:
        for epoch in np.unique(epochs):
            in_epoch = epochs == epoch
            indices[in_epoch] = _permute(indices[in_epoch], size, f"{seed}/{epoch}")
    return indices


def _permute(indices: np.ndarray, size: int, key: str) -> np.ndarray:
    """Map indices through a keyed permutation of `range(size)`.

    A Feistel network permutes the integers below a power of four. A result that is not below `size`
    is permuted again until it is, which is known as cycle walking (Black and Rogaway, 2002).
    """
    digest = hashlib.blake2b(key.encode(), digest_size=8 * _FEISTEL_ROUNDS).digest()
    half_bits = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    values, pending = indices.astype(np.uint64), np.ones(len(indices), bool)
    while pending.any():
        left, right = values[pending] >> half_bits, values[pending] & mask
        for round_key in np.frombuffer(digest, "<u8"):
            mixed = (right + round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half_bits))
        values[pending] = (left << half_bits) | right
        pending = values >= size
    return values.astype(np.int64)
