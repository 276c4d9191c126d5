"""Finds how much of the dispatchers' communication the order of the launches hides.

There are two streams. A collective starts once the kernels launched before it and the previous
collective have ended. The compute stream stops where it is told to wait for one.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import Tensor

from meshmoe.trainer.parallel.expert import allgather, hop
from meshmoe.trainer.parallel.expert.async_collective import Wait, waiting


class Timeline:
    def __init__(self) -> None:
        self._compute = self._link = 0.0  # when each stream will have run all that it was given
        self._sent = self._exposed = 0.0

    @property
    def hidden(self) -> float:
        """The seconds of communication for which the compute stream has not waited."""
        return self._sent - self._exposed

    def kernel(self, seconds: float) -> None:
        self._compute += seconds

    def collective(self, seconds: float, *, blocking: bool) -> None:
        self._link = max(self._link, self._compute) + seconds
        self._sent += seconds
        if blocking:
            self._wait_until(self._link)

    def _wait_until(self, end: float) -> None:
        self._exposed += max(0, end - self._compute)
        self._compute = max(self._compute, end)

    def _waiting(self, *args: Any) -> Wait:
        wait, end = waiting(*args), self._link  # of the collective that has just been launched

        def wait_in_time() -> Tensor:
            self._wait_until(end)
            return wait()

        return wait_in_time

    @contextlib.contextmanager
    def watching_waits(self) -> Iterator[None]:
        with (
            mock.patch.object(hop, "waiting", self._waiting),
            mock.patch.object(allgather, "waiting", self._waiting),
        ):
            yield
