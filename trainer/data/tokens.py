"""One source's token ids as a single sequence, however many files hold them.

Every kind of input (text, a prepared corpus, Megatron's files, `.npy`) is opened as `Tokens`, so
the code above this module does not know the kinds apart. Nothing is read until it is asked for.
"""

import bisect
import functools
import hashlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshmoe.trainer.data import background
from meshmoe.trainer.data.arrays import Array, DiskArray
from meshmoe.trainer.data.block_cache import BlockCache
from meshmoe.trainer.data.images import ImageStore
from meshmoe.trainer.data.remote import RemotePath
from meshmoe.trainer.errors import UserError

# A larger source is not scanned at start-up, unless the vocabulary size depends on it.
MAX_SCANNED_TOKENS = 1 << 28
_MAX_SCANNED_REMOTE_TOKENS = 1 << 20

_PROBES, _PROBE_TOKENS = 64, 4096  # the evenly spaced slices that a fingerprint hashes
_CHUNK_TOKENS, _CHUNKS_AHEAD = 1 << 20, 4
_INTERPOLATIONS, _MARGIN_DOCUMENTS = 4, 128
_SAMPLED_CONVERSATIONS = 64


class Part(NamedTuple):
    """The tokens of one file or shard."""

    ids: Array
    starts: Array | None = None  # each document's offset, in order from 0
    loss_mask: Array | None = None  # for conversations: true on tokens that are to be predicted


class PreparedInfo(NamedTuple):
    """What a prepared corpus records about its tokenizer and its ids."""

    tokenizer_name: str  # as given to `prepare`, for messages
    tokenizer_fingerprint: str
    vocab_size: int
    tokenizer_path: str  # the corpus's copy of the tokenizer, as a value for data.tokenizer
    stop_tokens: tuple[int, ...] | None  # that end its documents or turns. None: not recorded
    checksum: str | None  # see `Tokens.checksum`
    has_pairs: bool = False  # its documents alternate: a chosen conversation, and the rejected one


class Tokens:
    """The concatenation of a source's parts, addressed by token offset."""

    def __init__(
        self,
        source: str,
        parts: Sequence[Part],
        prepared: PreparedInfo | None = None,
        *,
        is_text: bool = False,
        images: ImageStore | None = None,
    ) -> None:
        """`source` names it in messages. `is_text` means that this run tokenised it from text."""
        self.source, self.prepared, self.is_text, self.images = source, prepared, is_text, images
        self.parts = [part for part in parts if len(part.ids)]
        self._part_offsets = [0, *itertools.accumulate(len(part.ids) for part in self.parts)]
        self.has_documents = all(part.starts is not None for part in self.parts)
        self.has_pairs = prepared is not None and prepared.has_pairs
        self.is_chat = any(part.loss_mask is not None for part in self.parts)
        self.cache: BlockCache | None = None  # None: the tokens are local
        first = self.parts[0].ids if self.parts else None
        if isinstance(first, DiskArray) and isinstance(first.path, RemotePath):
            self.cache = first.path.cache

    @property
    def is_scanned(self) -> bool:
        """Whether the source is small enough that every start reads all of it."""
        return len(self) <= (_MAX_SCANNED_REMOTE_TOKENS if self.cache else MAX_SCANNED_TOKENS)

    def __len__(self) -> int:
        return self._part_offsets[-1]

    def ids(self, start: int, stop: int) -> np.ndarray:
        """Return the ids in `[start, stop)`, as int64."""
        slices = [part.ids[local] for part, _, local in self._overlapping(start, stop)]
        return np.concatenate(slices, dtype=np.int64, casting="unsafe")

    def loss_mask(self, start: int, stop: int) -> np.ndarray:
        """Return which tokens in `[start, stop)` are to be predicted. Only for conversations."""
        slices = [
            part.loss_mask[local]
            for part, _, local in self._overlapping(start, stop)
            if part.loss_mask is not None
        ]
        return np.concatenate(slices)

    def starts(self, start: int, stop: int) -> np.ndarray:
        """Return the offsets in `[start, stop)` at which a document or a file begins."""
        spans = list(self._overlapping(start, stop))
        if self.cache and len(spans) > 1:
            return np.concatenate(background.map_concurrently(_starts_in, spans))
        return np.concatenate(list(map(_starts_in, spans)))

    def prefetch(self, start: int, stop: int, *, mask: bool = False, starts: bool = False) -> None:
        """Start to fetch remote ids in `[start, stop)`, and what `loss_mask` and `starts` read."""
        if self.cache is None:
            return
        for part, offset, local in self._overlapping(start, stop):
            for array in (part.ids, part.loss_mask if mask else None):
                if isinstance(array, DiskArray):
                    array.prefetch(local.start, local.stop)
            if starts and part.starts is not None:  # a search, whose reads depend on others
                background.submit(_starts_in, (part, offset, local))

    def id_range(self) -> tuple[int, int]:
        """Return the lowest id and the highest. This reads every token."""
        ranges = [(int(ids.min()), int(ids.max())) for ids in self._chunks()]
        return min(low for low, _ in ranges), max(high for _, high in ranges)

    @functools.cached_property
    def fingerprint(self) -> str:
        """The length and a hash of a few slices, which recognise the data under another path.

        It covers every image. Checkpoints store it, so its definition must never change.
        """
        digest = hashlib.sha256()
        starts = [probe * len(self) // _PROBES for probe in range(_PROBES)]
        for start in starts:
            self.prefetch(start, start + _PROBE_TOKENS)
        for start in starts:
            digest.update(self.ids(start, start + _PROBE_TOKENS).astype("<i8").tobytes())
        if self.images is not None:
            digest.update(self.images.digest)
        return f"{len(self)}-{digest.hexdigest()[:16]}"

    @functools.cached_property
    def checksum(self) -> str | None:
        """`DTYPE:CRC` of all ids as stored, which detects changes between the fingerprint's probes.

        It is None where computing it would take a pass over a large corpus.
        """
        if self.prepared is not None:
            return self.prepared.checksum
        if not (self.is_scanned or self.is_text):
            return None
        crc = 0
        for ids in self._chunks():
            crc = zlib.crc32(ids.data, crc)
        return f"{self.parts[0].ids[:0].dtype.name}:{crc}"

    def stop_tokens(self) -> set[int]:
        """Return the ids with which this corpus teaches a model to stop."""
        if self.prepared is None:
            return set()
        if self.prepared.stop_tokens is not None:
            return set(self.prepared.stop_tokens)
        # Format 1 does not record them, so take the last label of each of the first conversations.
        first, count = self.parts[0], _SAMPLED_CONVERSATIONS + 1
        assert first.starts is not None
        offsets = [*first.starts[:count].tolist(), len(first.ids)][:count]
        spans = itertools.pairwise(offsets)
        return {int(self.ids(*span)[self.loss_mask(*span)][-1]) for span in spans}

    def _overlapping(self, start: int, stop: int) -> Iterator[tuple[Part, int, slice]]:
        """Yield each part that overlaps the range, its global offset, and the local slice."""
        for index in range(bisect.bisect_right(self._part_offsets, start) - 1, len(self.parts)):
            offset = self._part_offsets[index]
            if offset >= stop:
                return
            yield self.parts[index], offset, slice(max(0, start - offset), stop - offset)

    def _chunks(self) -> Iterator[np.ndarray]:
        prefetched = 0
        for part, offset in zip(self.parts, self._part_offsets, strict=False):
            for start in range(0, len(part.ids), _CHUNK_TOKENS):
                while prefetched < offset + start + _CHUNKS_AHEAD * _CHUNK_TOKENS:
                    self.prefetch(prefetched, prefetched + _CHUNK_TOKENS)
                    prefetched += _CHUNK_TOKENS
                yield part.ids[start : start + _CHUNK_TOKENS]


def _starts_in(span: tuple[Part, int, slice]) -> np.ndarray:
    """Return the global offsets of the documents that begin in a slice of a part."""
    part, offset, local = span
    starts = np.zeros(1, np.int64) if part.starts is None else part.starts
    low, high = (_search(starts, token, len(part.ids)) for token in (local.start, local.stop))
    return starts[low:high].astype(np.int64) + offset


def _search(starts: Any, token: int, length: int) -> int:
    """Return how many documents start before `token`, in a part of `length` tokens.

    Interpolation first narrows the range, as bisection would read a dozen blocks of a large index,
    each of which may take a request.
    """
    if token == 0:
        return 0
    low, high, low_token, high_token = 0, len(starts), 0, length
    for _ in range(_INTERPOLATIONS):
        if high - low <= 2 * _MARGIN_DOCUMENTS:
            break
        guess = low + (high - low) * (token - low_token) // max(1, high_token - low_token)
        for probe in (min(guess, high) - _MARGIN_DOCUMENTS, guess + _MARGIN_DOCUMENTS):
            if not low <= probe < high:
                continue
            if (found := int(starts[probe])) < token:
                low, low_token = probe + 1, found
            else:
                high, high_token = probe, found
    return bisect.bisect_left(starts, token, low, high)


def require_known_ids(source: str, lowest: int, highest: int, vocab_size: int) -> None:
    """Refuse ids that lie outside the vocabulary."""
    if lowest < 0:
        raise UserError(f"{source} holds the token id {lowest}. Ids cannot be negative.")
    if highest >= vocab_size:
        raise UserError(
            f"{source} holds the token id {highest}, past the vocabulary of {vocab_size}. "
            f"Set model.vocab_size to at least {highest + 1}."
        )
