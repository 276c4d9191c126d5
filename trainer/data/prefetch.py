"""Reads each step's batches while the step before it runs."""

from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


def _use(device: torch.device) -> None:
    if device.type != "cpu":  # a new thread starts on GPU 0, and pinning memory would open that
        torch.get_device_module(device).set_device(device)


def fetched_ahead(
    read: Callable[[int], T], steps: range, device: torch.device, check: Callable[[int], None]
) -> Generator[tuple[T, list[Future]], None, None]:
    """Yield `read(step)` for each step, and what runs meanwhile: `check(step)`, and the next read.

    An error in a read is raised only when its own step is reached.
    """
    with ThreadPoolExecutor(1, "prefetch", _use, (device,)) as pool:
        current = pool.submit(read, steps.start) if steps else Future()
        for step in steps:
            batches, meanwhile = current.result(), [pool.submit(check, step)]
            if step + 1 in steps:
                current = pool.submit(read, step + 1)
                meanwhile.append(current)  # type: ignore[arg-type]
            yield batches, meanwhile
