"""The cache of remote blocks, and the window that fills it, with a store made of a function."""

import bisect
import multiprocessing
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from meshmoe.trainer.data import background
from meshmoe.trainer.data.block_cache import BLOCK_BYTES, CHUNK_BYTES, BlockCache, RemoteFile
from meshmoe.trainer.data.fetcher import Fetcher
from meshmoe.trainer.data.read_ahead import ReadAhead
from meshmoe.trainer.data.tokens import _search

CONTENT = np.random.default_rng(0).bytes(3 * CHUNK_BYTES + 5)


def remote_file(requests, name="a.tokens", size=None, before=lambda: None):
    def fetch(begin, end):
        requests.append((begin, end))
        before()
        return CONTENT[begin:end]

    return RemoteFile(name, size or len(CONTENT), fetch)


def held_bytes(cache):
    return sum(
        len(b) for one in (cache._evictable, *cache._resident.values()) for b in one.values()
    )


@pytest.mark.parametrize("capacity", [3 * BLOCK_BYTES, 2 * CHUNK_BYTES, 8 * CHUNK_BYTES])
def test_threads_read_the_right_bytes_within_the_bound(capacity):
    cache, file, rng = BlockCache(capacity), remote_file([]), np.random.default_rng(1)
    cache.add(file)
    spans = rng.integers([0, 0], [len(CONTENT) + 9, 50_000], (400, 2)).cumsum(1).tolist()

    def check(span):
        cache.prefetch(file, span[0] // 2, span[0] // 2 + 9000)
        return cache.read(file, *span) == CONTENT[slice(*span)]

    for _ in range(2):
        assert all(background.map_concurrently(check, spans))
        with cache._lock:
            assert 0 < held_bytes(cache) <= capacity
        cache.choose_resident(10**6)


def test_the_least_recently_used_block_is_evicted():
    cache, file = BlockCache(2 * BLOCK_BYTES), remote_file(requests := [])
    for block in (0, 1, 0, 2, 0, 1):
        cache.read(file, block * BLOCK_BYTES, block * BLOCK_BYTES + 1)
    assert [begin // BLOCK_BYTES for begin, _ in requests] == [0, 1, 2, 1]


@pytest.mark.parametrize(
    ("capacity", "samples", "fetched"),
    [(8, 100, CHUNK_BYTES), (4, 100, BLOCK_BYTES), (8, 10, BLOCK_BYTES)],
)
def test_a_file_is_resident_if_it_fits_and_pays(capacity, samples, fetched):
    cache, requests = BlockCache(capacity * CHUNK_BYTES), []
    tokens, index = remote_file(requests), remote_file(requests, "a.offsets", 100_000)
    cache.add(tokens), cache.add(index)
    cache.choose_resident(samples)
    cache.read(tokens, 9, 10), cache.read(index, 9, 10)
    assert requests == [(0, fetched), (0, 100_000)]


def test_a_read_shares_a_request_in_flight_and_a_failure_is_not_cached():
    started, release, requests = threading.Event(), threading.Event(), []

    def fail_once():
        started.set()
        if len(requests) == 1 and release.wait():
            raise OSError("down")

    cache, file = BlockCache(CHUNK_BYTES), remote_file(requests, before=fail_once)
    cache.prefetch(file, 0, 10)
    assert started.wait(10)
    threading.Timer(0.3, release.set).start()
    with pytest.raises(OSError, match="down"):
        cache.read(file, 5, 20)
    assert len(requests) == 1 and cache.read(file, 5, 20) == CONTENT[5:20]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_threads_of_its_own():
    assert background.submit(abs, -1).result() == 1
    child = multiprocessing.get_context("fork").Process(
        target=lambda: background.submit(abs, -1).result(10)
    )
    child.start(), child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize(("blocks", "lead", "warnings"), [(1, 31, 0), (16, 3, 0), (129, 0, 1)])
def test_the_window_opens_gradually_and_fits_the_cache(blocks, lead, warnings, caplog):
    cache, file, prefetched = BlockCache(128 * BLOCK_BYTES), remote_file([]), []

    def prefetch(step):
        prefetched.append(step)
        cache.prefetch(file, 0, blocks * BLOCK_BYTES)

    ahead, leads = ReadAhead(cache, range(7, 107), prefetch), []
    for step in range(7, 107):
        ahead.advance(step)
        leads.append(prefetched[-1] - step)
    assert prefetched == list(range(7, 107)) and leads[0] <= 1 and max(leads) == lead
    assert caplog.text.count("Raise data.cache_bytes") == warnings


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_fetcher_outlives_a_stop_signal_and_the_rank_takes_over_if_it_dies():
    fetcher, pid = Fetcher(), partial(os.readlink, b"/proc/self")
    assert int(fetcher.run(pid)) == os.getpid()
    fetcher.start([pid])
    wait_until(lambda: fetcher.is_up)
    child = int(fetcher.run(pid))
    os.kill(child, signal.SIGTERM)
    with pytest.raises(FileNotFoundError, match="absent"):
        fetcher.run(Path("absent").read_bytes)
    assert int(fetcher.run(pid)) == child != os.getpid()
    os.kill(child, signal.SIGKILL)
    assert int(fetcher.run(pid)) == os.getpid()


def test_a_fetcher_that_cannot_read_ends_unused():
    fetcher = Fetcher()
    fetcher.start([Path("absent").read_bytes])
    wait_until(lambda: fetcher._process.returncode == 0)
    assert not fetcher.is_up


@pytest.mark.parametrize("skew", [0, 1, 8])
def test_the_search_for_a_document_agrees_with_bisection(skew):
    rng = np.random.default_rng(skew)
    lengths = (rng.integers(0, 9, 20_000) * np.linspace(1, 3, 20_000) ** skew).astype(np.int64)
    starts, total = lengths.cumsum() - lengths, int(lengths.sum())
    for token in [0, 1, total, total + 999, *rng.integers(0, total, 300), *starts[::97]]:
        assert _search(starts, int(token), total) == bisect.bisect_left(starts, token)
