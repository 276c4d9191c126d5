"""A bounded cache, in memory, of blocks of files in an object store.

Under a global shuffle each sample lies somewhere else, so a miss fetches only the blocks that it
needs, in one ranged request, and the least recently used are evicted. But a request costs
milliseconds of CPU. So files that fit can be made resident: a miss there fetches a whole chunk,
which is never evicted, and the requests soon end.

The cache belongs to one process and one opening of the data, so nothing in it outlives a run.
"""

import functools
import itertools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import PurePosixPath

from meshmoe.trainer.data import background
from meshmoe.trainer.data.fetcher import Fetcher

BLOCK_BYTES = 8192  # as for checksums, so that verifying a block fetches no other
CHUNK_BYTES = 1 << 20

_MAX_RESIDENT_FRACTION = 0.75
_MIN_SAMPLES_A_CHUNK = 4  # with fewer, a resident file costs many bytes and saves few requests
_MIN_REQUESTS_FOR_A_FETCHER = 256  # which take as much CPU time as starting it


@dataclass(frozen=True, eq=False)
class RemoteFile:
    """One version of a file in a store."""

    url: str
    size: int
    fetch: Callable[[int, int], bytes]  # requests a range of bytes, in any process


_Key = tuple[RemoteFile, int]  # with the number of a block
_Blocks = dict[int, bytes]


class BlockCache:
    """Holds at most `capacity` bytes. Any thread may use it, and they share requests in flight."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.evictable_capacity = capacity  # what resident files leave
        self.prefetched_bytes = 0  # a running total, of evictable blocks, whether or not they hit
        self.fetcher = Fetcher()
        self._files: set[RemoteFile] = set()
        self._resident: dict[RemoteFile, _Blocks] = {}
        self._evictable: OrderedDict[_Key, bytes] = OrderedDict()  # least recently used first
        self._in_flight: dict[_Key, Future[_Blocks]] = {}
        self._lock = threading.Lock()

    def add(self, file: RemoteFile) -> None:
        """Record a file that the run may read, for `choose_resident`."""
        self._files.add(file)

    def prepare_for(self, samples: int) -> None:
        """Choose the resident files, and start the fetcher if many requests are still to come."""
        self.choose_resident(samples)
        requests = sum(-(-file.size // CHUNK_BYTES) for file in self._resident)
        if len(self._resident) < len(self._files):
            requests += samples
        if requests >= _MIN_REQUESTS_FOR_A_FETCHER:
            by_store = {file.url.partition(":")[0]: file for file in self._files if file.size}
            self.fetcher.start([functools.partial(file.fetch, 0, 1) for file in by_store.values()])

    def choose_resident(self, samples: int) -> None:
        """Make the files resident that fit, and that pay if so many samples are yet to be read.

        Files of one suffix go together, the smallest first: checksums, indices, and then tokens.
        """
        by_suffix = defaultdict(list)
        for file in self._files:
            by_suffix[PurePosixPath(file.url).suffix].append(file)
        groups = [(sum(file.size for file in files), files) for files in by_suffix.values()]
        worthwhile = samples * CHUNK_BYTES / _MIN_SAMPLES_A_CHUNK
        limit, total = min(_MAX_RESIDENT_FRACTION * self.capacity, worthwhile), 0
        with self._lock:
            self._resident = {}
            for size, files in sorted(groups, key=lambda group: group[0]):
                if total + size <= limit:
                    self._resident |= {file: {} for file in files}
                    total += size
            self.evictable_capacity = self.capacity - total
            for file, block in [key for key in self._evictable if key[0] in self._resident]:
                self._resident[file][block] = self._evictable.pop((file, block))
            self._evict()

    def read(self, file: RemoteFile, begin: int, end: int) -> bytes:
        """Return a range of bytes, which is cut short at the end of the file."""
        wanted = _blocks_of(file, begin, end)
        found = self._load(file, wanted)
        first_byte = wanted.start * BLOCK_BYTES
        return b"".join(found[block] for block in wanted)[begin - first_byte : end - first_byte]

    def prefetch(self, file: RemoteFile, begin: int, end: int) -> None:
        """Start to fetch a range of bytes. A failure is dropped, and `read` will ask again."""
        wanted = _blocks_of(file, begin, end)
        with self._lock:
            if file not in self._resident:
                self.prefetched_bytes += len(wanted) * BLOCK_BYTES
            absent = [block for block in wanted if self._get(file, block) is None]
            needs_request = any((file, block) not in self._in_flight for block in absent)
        if needs_request:
            background.submit(self._load, file, wanted, False)

    def _load(self, file: RemoteFile, wanted: range, wait: bool = True) -> _Blocks:
        """Return blocks by their number. With `wait`, also those that other threads fetch."""
        with self._lock:
            found = {n: data for n in wanted if (data := self._get(file, n)) is not None}
            if len(found) == len(wanted):
                return found
            flights = {n: self._in_flight.get((file, n)) for n in wanted if n not in found}
            missing = [block for block, flight in flights.items() if flight is None]
            if missing:
                span, flight = self._span_to_fetch(file, missing), Future[_Blocks]()
                self._in_flight |= dict.fromkeys(itertools.product([file], span), flight)
        if missing:
            found |= self._fetch(file, span, flight)
        for other in {*flights.values()} if wait else ():
            if other is not None:
                found |= other.result()
        return found

    def _span_to_fetch(self, file: RemoteFile, missing: list[int]) -> range:
        first, stop = missing[0], missing[-1] + 1
        if file in self._resident:
            blocks = CHUNK_BYTES // BLOCK_BYTES
            first, stop = first - first % blocks, stop + -stop % blocks
        return _blocks_of(file, first * BLOCK_BYTES, stop * BLOCK_BYTES)

    def _fetch(self, file: RemoteFile, span: range, flight: Future[_Blocks]) -> _Blocks:
        blocks: _Blocks = {}
        try:
            begin, end = span.start * BLOCK_BYTES, min(file.size, span.stop * BLOCK_BYTES)
            data = self.fetcher.run(functools.partial(file.fetch, begin, end))
            for block, start in zip(span, range(0, len(data), BLOCK_BYTES), strict=True):
                blocks[block] = data[start : start + BLOCK_BYTES]
            flight.set_result(blocks)
        except BaseException as error:
            flight.set_exception(error)
            raise
        finally:
            with self._lock:
                for block in span:
                    self._in_flight.pop((file, block), None)
                if file in self._resident:
                    self._resident[file] |= blocks
                else:
                    self._evictable.update(((file, n), one) for n, one in blocks.items())
                    self._evict()
        return blocks

    def _get(self, file: RemoteFile, block: int) -> bytes | None:
        if file in self._resident:
            return self._resident[file].get(block)
        if (data := self._evictable.get((file, block))) is not None:
            self._evictable.move_to_end((file, block))
        return data

    def _evict(self) -> None:
        while len(self._evictable) * BLOCK_BYTES > self.evictable_capacity:
            self._evictable.popitem(last=False)


def _blocks_of(file: RemoteFile, begin: int, end: int) -> range:
    end = min(end, file.size)
    return range(begin // BLOCK_BYTES, -(-end // BLOCK_BYTES) if begin < end else 0)
