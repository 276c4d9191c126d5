"""Runs a function on a job's ranks, however they come to exist."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from meshmoe.launch import stop
from meshmoe.launch.failures import FailureBoard
from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.local import LocalRanks, warm_up
from meshmoe.launch.rank import LaunchError, Rank, RankFailure
from meshmoe.launch.torchrun import leave_with_torchrun
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.errors import UserError

T = TypeVar("T")

# torch's optimizers import dynamo when the first one is made: seconds, for each rank.
_PRELOAD = ["meshmoe.trainer.run.driver", "meshmoe.trainer.verify.compare", "torch._dynamo"]


def expect_ranks(world_size: int) -> None:
    """Let the ranks' imports run while the job is still being checked."""
    if world_size > 1 and rank_from_environment() is None:
        warm_up(_PRELOAD)


def run_on_ranks(target: Callable[[Rank], T], job: Job, *, apart: bool = False) -> T:
    return run_on_some_ranks(target, job.layout.world_size, job.device_type, apart=apart)


def run_on_some_ranks(
    target: Callable[[Rank], T], count: int, device_type: str, *, apart: bool
) -> T:
    """The result of rank 0, or under a launcher of this rank."""
    if (rank := rank_from_environment()) is not None:
        leave_with_torchrun()
        if rank.world_size == 1:
            return target(rank)
        board = failure_board(rank)
        rank = replace(rank, abort=lambda failure: board.fail(f"error: {failure.message}"))
        with board.watching():
            return target(rank)
    if count == 1 and not apart:
        return target(Rank())
    return _local_ranks(count, device_type).run(target)[0]


def supervise(target: Callable[[Rank], T], job: Job, *, apart: bool) -> tuple[T, int]:
    """For a target that listens for the stop signals, and can be run again after a failure.

    Also returns the signal that this process was sent and passed on, or 0. With `apart`, even one
    rank has a process of its own.
    """
    restarts = job.config.launch.max_restarts
    here = job.layout.world_size == 1 and not restarts and not apart
    if here or rank_from_environment() is not None:
        return run_on_ranks(target, job), 0
    ranks, failures = _local_ranks(job.layout.world_size, job.device_type), 0
    with stop.listening(speak=True, relay=ranks.relay) as request:
        while True:
            try:
                return ranks.run(target)[0], request.number
            except RankFailure as failure:
                failures += 1
                if failure.lasting or request.number or failures > restarts:
                    raise
                again = f"Starting the ranks again: restart {failures} of {restarts}."
                print(f"warning: {failure}", again, sep="\n", file=sys.stderr, flush=True)


def _local_ranks(count: int, device_type: str) -> LocalRanks:
    if fork := device_type == "cpu":
        warm_up(_PRELOAD)
    return LocalRanks(count, expected=(UserError, LaunchError), fork=fork)


@functools.cache
def failure_board(rank: Rank) -> FailureBoard:
    from meshmoe.trainer.parallel.world import connect_store

    return FailureBoard(rank, connect_store)
