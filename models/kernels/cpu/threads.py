"""Runs independent pieces of CPU work on a core each.

When all cores share each small product, they wait for one another after every operation and pass
its result between their caches. A core that takes a piece from start to end does neither.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

T = TypeVar("T")

# With less to do, the threads would mostly be waiting for the interpreter's lock.
_LEAST_MEAN_COST = 1 << 23


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    pool, started = ThreadPoolExecutor(threads, "kernel"), threading.Barrier(threads)

    def go_alone(_: int) -> None:
        torch.get_num_threads()  # a thread's first use of torch would overwrite the setting
        torch.set_num_threads(1)
        started.wait()

    list(pool.map(go_alone, range(threads)))
    torch.set_num_threads(threads)  # the last value set is what later threads start with
    return pool


os.register_at_fork(after_in_child=_pool.cache_clear)


def for_each(work: Callable[[T], None], pieces: Sequence[T], costs: Sequence[int]) -> None:
    """Outside autograd. `costs` are the multiply-adds in each of a piece's products.

    No two pieces may write to the same memory, so the result does not depend on their order.
    """
    threads, left = torch.get_num_threads(), sum(costs)
    order = sorted(range(len(pieces)), key=costs.__getitem__)
    # All threads share a piece that would keep the others waiting.
    while order and (
        threads == 1 or costs[order[-1]] * threads > left or left < _LEAST_MEAN_COST * len(order)
    ):
        left -= costs[order[-1]]
        work(pieces[order.pop()])
    if not order:
        return
    inference = torch.is_inference_mode_enabled()

    def run(piece: T) -> None:
        with torch.inference_mode(inference), torch.no_grad():
            work(piece)

    running = [_pool(threads).submit(run, pieces[index]) for index in reversed(order)]
    for finished in wait(running).done:
        finished.result()
