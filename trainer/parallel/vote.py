"""Lets the ranks agree, once a step, on whether any of them has been asked to stop."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from launch.stop import StopRequest


class StopVote:
    def __init__(self, request: StopRequest, group: dist.ProcessGroup) -> None:
        """`group` is on the host and has no other use, so a vote never waits for a device."""
        self._request, self._group = request, group

    def cast(self) -> Callable[[], int]:
        """A collective, which runs meanwhile. Its result is a signal's number, or 0."""
        if self._group.size() == 1:
            return lambda: self._request.number
        number = torch.tensor([self._request.number])
        work = dist.all_reduce(number, dist.ReduceOp.MAX, self._group, async_op=True)

        def count() -> int:
            work.wait()
            return int(number)

        return count
