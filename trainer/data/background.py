"""The threads on which a process waits for many requests to a store at once.

They are daemons, unlike a `ThreadPoolExecutor`'s, so a process never waits for the client's retries
of a read that it no longer needs before it can exit.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

MAX_REQUESTS = 64  # in flight, in one process

_Tasks = queue.SimpleQueue[tuple[Future, Callable[[], Any]]]


def submit(function: Callable[..., R], *args: Any) -> Future[R]:
    """Call a function in the background. Calls start in the order of their submission."""
    future = Future[R]()
    _task_queue(os.getpid()).put((future, functools.partial(function, *args)))
    return future


def map_concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `function` of each item, or raise the first item's error."""
    calls = [(item, submit(function, item)) for item in items]
    try:
        # Run a call that has not started here, so that a background thread can use this too.
        return [function(item) if future.cancel() else future.result() for item, future in calls]
    finally:
        for _, future in calls:
            future.cancel()


@functools.cache
def _task_queue(pid: int) -> _Tasks:
    """Start the threads of a process. A forked child has none of its parent's."""
    tasks = _Tasks()
    for _ in range(MAX_REQUESTS):
        threading.Thread(target=_work, args=(tasks,), name="fetch", daemon=True).start()
    return tasks


def _work(tasks: _Tasks) -> None:
    while True:
        _run(*tasks.get())


def _run(future: Future[R], call: Callable[[], R]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
