"""Reads each step's batches while the step before it runs."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


def _use(device: torch.device) -> None:
    if device.type != "cpu":  # a new thread starts on GPU 0, and pinning memory would open that
        torch.get_device_module(device).set_device(device)


def fetched_ahead(
    read: Callable[[int], T], steps: range, device: torch.device
) -> Generator[T, None, None]:
    """`read(step)` for each step. An error is raised only when its own step is reached."""
    with ThreadPoolExecutor(1, "prefetch", _use, (device,)) as pool:
        coming = None
        for step in steps:
            current = coming or pool.submit(read, step)
            coming = pool.submit(read, step + 1) if step + 1 in steps else None
            yield current.result()
