"""Lets the ranks agree, once a step, on whether to stop.

A signal such as SIGTERM, or a fault such as a full disk, may reach only one rank. All ranks must
still stop after the same step, because saving a checkpoint is a collective. So each step they
all-reduce one number with MAX, asynchronously and on the host.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from meshmoe.launch.stop import StopRequest

T = TypeVar("T")

FAULT = 255  # the vote for a fault. It is above every signal number, so it wins.


class StopVote:
    """Combines this rank's stop request and faults with those of the other ranks.

    `group` is a gloo group with no other use, so that a vote never waits for a device.
    """

    def __init__(self, request: StopRequest, group: dist.ProcessGroup) -> None:
        self._request, self._group = request, group
        self._fault: str | None = None

    def report(self, fault: str | None) -> None:
        """Record a fault, if any. At the next vote the run saves, and fails with this message."""
        self._fault = self._fault or fault

    def cast(self) -> Callable[[], int]:
        """Start the all-reduce, and return a function that waits for its result.

        The result is 0 to continue, a signal's number, or `FAULT`.
        """
        local_vote = FAULT if self._fault else self._request.number
        if self._group.size() == 1:
            # With nobody to agree with, a signal that arrives during the step counts at once.
            return lambda: local_vote or self._request.number
        votes = torch.tensor([local_vote])
        work = dist.all_reduce(votes, dist.ReduceOp.MAX, self._group, async_op=True)

        def wait() -> int:
            work.wait()
            return int(votes)

        return wait

    def first_fault(self) -> str | None:
        """Return the fault of the lowest rank that has one, or None. This is a collective."""
        return self.first(self._fault)

    def first(self, value: T | None) -> T | None:
        """Return the value of the lowest rank that has one, or None. This is a collective."""
        size = self._group.size()
        source = torch.tensor([self._group.rank() if value else size])
        dist.all_reduce(source, dist.ReduceOp.MIN, self._group)
        if int(source) == size:
            return None
        values = [value]
        dist.broadcast_object_list(values, int(source), self._group, torch.device("cpu"))
        return values[0]
