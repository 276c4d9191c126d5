"""One source's ids as a single run, however many files hold them. Nothing is read until needed."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from trainer.errors import UserError

_PROBES, _PROBE_TOKENS = 64, 4096
_MOST_MAPS = 96  # each holds a file descriptor


class Array(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, key: Any, /) -> Any: ...


@dataclass(frozen=True, eq=False)
class OnDisk:
    """A 1-D array in a file, which is mapped while it is in use."""

    path: Path
    dtype: str
    length: int
    offset: int = 0

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, key: Any) -> Any:
        return _mapped(self)[key]


@functools.lru_cache(_MOST_MAPS)
def _mapped(array: OnDisk) -> np.ndarray:
    if not array.length:
        return np.empty(0, array.dtype)
    try:
        return np.asarray(np.memmap(array.path, array.dtype, "r", array.offset, array.length))
    except OSError as error:
        raise UserError(f"Cannot read {array.path}: {error.strerror}.") from None
    except ValueError:
        raise UserError(f"{array.path} has been cut short. Restore it.") from None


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


class Tokens:
    def __init__(self, source: str, parts: Sequence[Part], maker: Maker | None = None) -> None:
        """`source` is for messages."""
        self.source, self.maker = source, maker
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

    def extremes(self) -> tuple[int, int]:
        """The lowest id and the highest. It reads everything."""
        pairs = [(int(part.ids[:].min()), int(part.ids[:].max())) for part in self.parts]
        return min(low for low, _ in pairs), max(high for _, high in pairs)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Knows the same tokens under another path. Checkpoints hold it, so it cannot change."""
        digest = hashlib.sha256()
        for probe in range(_PROBES):
            start = probe * len(self) // _PROBES
            digest.update(self.ids(start, start + _PROBE_TOKENS).astype("<i8").tobytes())
        return f"{len(self)}-{digest.hexdigest()[:16]}"


def require_known_ids(source: str, lowest: int, highest: int, vocabulary: int) -> None:
    if lowest < 0:
        raise UserError(f"{source} holds the token id {lowest}. Ids cannot be negative.")
    if highest >= vocabulary:
        raise UserError(
            f"{source} holds the token id {highest}, past the vocabulary of {vocabulary}. "
            f"Set model.vocab_size to at least {highest + 1}."
        )
