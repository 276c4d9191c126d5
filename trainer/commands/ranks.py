"""Runs a function on a job's ranks, however they come to exist."""

from collections.abc import Callable
from typing import TypeVar

from launch.local import run_local, warm_up
from launch.rank import Rank
from launch.torchrun import FailureBoard, rank_from_environment
from trainer.config.job import Job
from trainer.errors import UserError

T = TypeVar("T")

# torch's optimizers import dynamo when the first one is made: seconds, for each rank.
_PRELOAD = ["trainer.commands.train_rank", "trainer.verification.compare", "torch._dynamo"]


def expect_ranks(world_size: int) -> None:
    """Let the ranks' imports run while the job is still being checked."""
    if world_size > 1 and rank_from_environment() is None:
        warm_up(_PRELOAD)


def run_on_ranks(target: Callable[[Rank], T], job: Job) -> T:
    """The result of rank 0, or under a launcher of this rank."""
    if (rank := rank_from_environment()) is not None:
        if rank.world_size > 1:
            failure_board().watch()
        return target(rank)
    world_size, fork = job.layout.world_size, job.device_type == "cpu"
    if world_size == 1:
        return target(Rank())
    if fork:
        expect_ranks(world_size)
    return run_local(target, world_size, expected=(UserError,), fork=fork)[0]


def failure_board() -> FailureBoard:
    from trainer.parallel.world import connect_store

    return FailureBoard(connect_store)
