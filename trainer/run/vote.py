"""Lets the ranks agree, once a step, on whether any of them must stop."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from meshmoe.launch.stop import StopRequest

FAULT = 255  # in place of a signal's number, and above them all


class StopVote:
    def __init__(self, request: StopRequest, group: dist.ProcessGroup) -> None:
        """`group` is on the host and has no other use, so a vote never waits for a device."""
        self._request, self._group = request, group
        self._fault: str | None = None

    def report(self, fault: str | None) -> None:
        """Have the run save at the next vote, and then fail with this message."""
        self._fault = self._fault or fault

    def cast(self) -> Callable[[], int]:
        """A collective, which runs meanwhile. Its result is a signal's number, `FAULT`, or 0."""
        own = FAULT if self._fault else self._request.number
        if self._group.size() == 1:
            return lambda: own or self._request.number
        number = torch.tensor([own])
        work = dist.all_reduce(number, dist.ReduceOp.MAX, self._group, async_op=True)

        def count() -> int:
            work.wait()
            return int(number)

        return count

    def first_fault(self) -> str | None:
        """A collective. Return what the lowest rank has reported, if any has."""
        faults: list[str | None] = [None] * self._group.size()
        dist.all_gather_object(faults, self._fault, self._group)
        return next(filter(None, faults), None)
