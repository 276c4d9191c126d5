"""Times a rank's work without making the host wait for the device."""

import contextlib
import time
from collections.abc import Iterator

import torch

from meshmoe.trainer.parallel.expert.overlap import backward_thread_seconds


class Stopwatch:
    """Sums spans of work.

    On a GPU a span lies between two events of the current stream. On a CPU it is the CPU time
    of one of the rank's threads, which leaves out waits for other ranks, and for a core.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._seconds = device, 0.0
        self._events: list[tuple[torch.Event, torch.Event]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self._device.type == "cpu":
            thread, process = time.thread_time() + backward_thread_seconds(), time.process_time()
            yield
            seconds = time.thread_time() + backward_thread_seconds() - thread
            # With several threads, the calling one sleeps while a pool runs the experts.
            if (threads := torch.get_num_threads()) > 1:
                seconds = max(seconds, (time.process_time() - process) / threads)
            self._seconds += seconds
            return
        start, end = (
            torch.get_device_module(self._device).Event(enable_timing=True) for _ in range(2)
        )
        start.record()
        yield
        end.record()
        self._events.append((start, end))

    def seconds(self) -> float:
        """Return the total. The device must have finished the spans."""
        return self._seconds + sum(start.elapsed_time(end) for start, end in self._events) / 1e3
