"""Fetches the remote data of later batches while earlier ones are in use.

Each batch's samples are known in advance, so nothing is guessed and nothing is fetched in vain.
"""

import logging
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from meshmoe.trainer.data.block_cache import BlockCache

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_BATCHES_AHEAD = 32
# The window opens gradually, so that the first batches do not wait behind the requests of others.
_NEW_BATCHES = 2
_BATCHES_BEFORE_PREPARING = 4  # the cache, whose larger requests would delay the first steps
# Of the evictable blocks. The rest is for the batch in use, indices and evaluation.
_MAX_CACHE_FRACTION = 0.5


class ReadAhead:
    """A window over `batches`. `prefetch(batch)` starts the requests of one, and does not wait.

    With no cache, the data is local and this does nothing. `samples` is about how many this rank
    reads in all, if the cache should prepare for that.
    """

    def __init__(
        self,
        cache: BlockCache | None,
        batches: range,
        prefetch: Callable[[int], None],
        samples: int = 0,
    ) -> None:
        self._cache, self._batches = cache, batches
        self._prefetch, self._samples = prefetch, samples
        self._window: deque[int] = deque()  # the bytes of each batch from `_index` on
        self._index, self._has_warned = 0, False

    def before(self, read: Callable[[int], T]) -> Callable[[int], T]:
        """Return a function that moves the window to a batch, and then reads it."""

        def advance_and_read(batch: int) -> T:
            self.advance(batch)
            result = read(batch)
            if self._cache is not None and batch == self._batches[-1]:
                self._cache.fetcher.stop()
            return result

        return advance_and_read

    def advance(self, batch: int) -> None:
        """Move the window to a batch that is about to be read. Call it for each batch in order."""
        if (cache := self._cache) is None:
            return
        index, window = self._batches.index(batch), self._window
        for _ in range(min(index - self._index, len(window))):
            window.popleft()
        self._index = index
        if index == _BATCHES_BEFORE_PREPARING and self._samples:
            cache.prepare_for(self._samples)
        room = _MAX_CACHE_FRACTION * cache.evictable_capacity
        for later in self._batches[index + len(window) : index + _MAX_BATCHES_AHEAD][:_NEW_BATCHES]:
            if window and sum(window) + window[-1] > room:
                break
            before = cache.prefetched_bytes
            self._prefetch(later)
            window.append(cache.prefetched_bytes - before)
        if window[0] > cache.evictable_capacity and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"A batch reads {window[0]:,} bytes, which do not fit in the cache, so it is "
                f"fetched slowly. Raise data.cache_bytes to {16 * window[0]:,}."
            )
