"""One source's ids as a single run, however many files hold them. Nothing is read until needed."""

import bisect
import functools
import hashlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshmoe.trainer.data.arrays import Array
from meshmoe.trainer.errors import UserError

# A file with more tokens is never read through at start-up, unless the vocabulary depends on it.
LARGEST_SCAN = 1 << 28
_PROBES, _PROBE_TOKENS = 64, 4096
_TOKENS_AT_ONCE = 1 << 20


class Part(NamedTuple):
    ids: Array
    starts: Array | None = None  # of its documents, in order from 0
    labelled: Array | None = None  # 1 for each token that is to be learnt


class Maker(NamedTuple):
    """The tokenizer of a prepared corpus."""

    name: str
    fingerprint: str
    vocabulary: int
    kept_in: str  # a value for data.tokenizer
    stop_tokens: tuple[int, ...] | None  # that end its documents or turns. None: not recorded
    checksum: str | None  # of all its ids, as `Tokens.checksum` is


class Tokens:
    def __init__(
        self, source: str, parts: Sequence[Part], maker: Maker | None = None, *, text: bool = False
    ) -> None:
        """`source` is for messages. With `text`, the ids were made from text for this run."""
        self.source, self.maker, self.is_text = source, maker, text
        self.parts = [part for part in parts if len(part.ids)]
        self._edges = [0, *itertools.accumulate(len(part.ids) for part in self.parts)]
        self.has_documents = all(part.starts is not None for part in self.parts)
        self.is_chat = any(part.labelled is not None for part in self.parts)

    def __len__(self) -> int:
        return self._edges[-1]

    def _within(self, start: int, stop: int) -> Iterator[tuple[Part, int, slice]]:
        """Each part that the range touches, where it begins, and its share of the range."""
        for index in range(bisect.bisect_right(self._edges, start) - 1, len(self.parts)):
            if (first := self._edges[index]) >= stop:
                return
            yield self.parts[index], first, slice(max(0, start - first), stop - first)

    def ids(self, start: int, stop: int) -> np.ndarray:
        pieces = [part.ids[own] for part, _, own in self._within(start, stop)]
        return np.concatenate(pieces, dtype=np.int64, casting="unsafe")

    def labelled(self, start: int, stop: int) -> np.ndarray:
        within = self._within(start, stop)
        return np.concatenate([p.labelled[own] for p, _, own in within if p.labelled is not None])

    def starts(self, start: int, stop: int) -> np.ndarray:
        """Where documents begin in the range. A file's start always counts."""
        found = []
        for part, first, own in self._within(start, stop):
            starts: Any = np.zeros(1, np.int64) if part.starts is None else part.starts
            low, high = (bisect.bisect_left(starts, edge) for edge in (own.start, own.stop))
            found.append(starts[low:high].astype(np.int64) + first)
        return np.concatenate(found)

    def _chunks(self) -> Iterator[np.ndarray]:
        for part in self.parts:
            for start in range(0, len(part.ids), _TOKENS_AT_ONCE):
                yield part.ids[start : start + _TOKENS_AT_ONCE]

    def extremes(self) -> tuple[int, int]:
        """The lowest id and the highest. It reads everything."""
        pairs = [(int(ids.min()), int(ids.max())) for ids in self._chunks()]
        return min(low for low, _ in pairs), max(high for _, high in pairs)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Knows the same tokens under another path. Checkpoints hold it, so it cannot change."""
        digest = hashlib.sha256()
        for probe in range(_PROBES):
            start = probe * len(self) // _PROBES
            digest.update(self.ids(start, start + _PROBE_TOKENS).astype("<i8").tobytes())
        return f"{len(self)}-{digest.hexdigest()[:16]}"

    @functools.cached_property
    def checksum(self) -> str | None:
        """Return `DTYPE:CRC` of every id as stored, which sees what the fingerprint's probes miss.

        None where that would take a pass over a large corpus.
        """
        if self.maker is not None:
            return self.maker.checksum
        if len(self) > LARGEST_SCAN and not self.is_text:
            return None
        crc = functools.reduce(lambda so_far, ids: zlib.crc32(ids.data, so_far), self._chunks(), 0)
        return f"{self.parts[0].ids[:0].dtype.name}:{crc}"

    def stop_tokens(self) -> set[int]:
        """Return the ids with which this corpus teaches a model to stop."""
        if self.maker is None:
            return set()
        if self.maker.stop_tokens is not None:
            return set(self.maker.stop_tokens)
        # Conversations of format 1: the last label of each, among the first few.
        starts = self.parts[0].starts
        assert starts is not None
        edges = [*starts[: _PROBES + 1].tolist(), len(self.parts[0].ids)][: _PROBES + 1]
        spans = itertools.pairwise(edges)
        return {int(self.ids(*span)[self.labelled(*span)][-1]) for span in spans}


def require_known_ids(source: str, lowest: int, highest: int, vocabulary: int) -> None:
    if lowest < 0:
        raise UserError(f"{source} holds the token id {lowest}. Ids cannot be negative.")
    if highest >= vocabulary:
        raise UserError(
            f"{source} holds the token id {highest}, past the vocabulary of {vocabulary}. "
            f"Set model.vocab_size to at least {highest + 1}."
        )
