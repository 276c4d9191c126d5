"""Runs independent CPU tasks on one core each.

When all cores share each small matmul, they synchronise after every operation and pass its result
between their caches. A core that runs a task from start to end does neither.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

T = TypeVar("T")

# With smaller tasks, the threads would mostly wait for the GIL.
_MIN_MEAN_COST = 1 << 23


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    pool, started = ThreadPoolExecutor(threads, "kernel"), threading.Barrier(threads)

    def make_single_threaded(_: int) -> None:
        torch.get_num_threads()  # a thread's first use of torch would overwrite the setting
        torch.set_num_threads(1)
        started.wait()

    list(pool.map(make_single_threaded, range(threads)))
    torch.set_num_threads(threads)  # later threads start with the last value that was set
    return pool


os.register_at_fork(after_in_child=_pool.cache_clear)


def for_each(work: Callable[[T], None], tasks: Sequence[T], costs: Sequence[int]) -> None:
    """Call `work` on each task, outside autograd. A cost is the multiply-adds of one matmul.

    No two tasks may write to the same memory, so the result does not depend on their order.
    """
    threads, remaining = torch.get_num_threads(), sum(costs)
    order = sorted(range(len(tasks)), key=costs.__getitem__)
    # A task that would keep the other cores waiting runs here, with torch's intra-op threads.
    while order:
        dominates = costs[order[-1]] * threads > remaining
        too_small = remaining < _MIN_MEAN_COST * len(order)
        if threads > 1 and not dominates and not too_small:
            break
        remaining -= costs[order[-1]]
        work(tasks[order.pop()])
    if not order:
        return
    inference = torch.is_inference_mode_enabled()

    def run(task: T) -> None:
        with torch.inference_mode(inference), torch.no_grad():
            work(task)

    running = [_pool(threads).submit(run, tasks[index]) for index in reversed(order)]
    for finished in wait(running).done:
        finished.result()
