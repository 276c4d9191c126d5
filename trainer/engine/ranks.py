"""Runs a function on every rank of a job, however the ranks are started.

There are three cases. Under torchrun or srun this process is already one of the ranks. A job with
one rank runs in this process. Otherwise `launch/local.py` starts a process for each rank.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from meshmoe.launch.failures import FailureBoard
from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.local import LocalRanks, start_fork_server
from meshmoe.launch.rank import LaunchError, Rank
from meshmoe.launch.torchrun import exit_with_torchrun
from meshmoe.models.targets import TargetError, pickle_main_classes, restore_main_classes
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.errors import UserError

T = TypeVar("T")

# torch's optimizers import dynamo when the first one is made, which takes each rank seconds.
_PRELOAD = ["meshmoe.trainer.run.driver", "meshmoe.trainer.verify.compare", "torch._dynamo"]


def preload_for_ranks(world_size: int) -> None:
    """Start the ranks' imports in the background, to overlap them with the job's checks."""
    if world_size > 1 and rank_from_environment() is None:
        start_fork_server(_PRELOAD)


def run_on_ranks(target: Callable[[Rank], T], job: Job, *, isolated: bool = False) -> T:
    """Run `target` on the job's ranks. Return rank 0's result, or under a launcher this rank's.

    With `isolated`, even a single rank runs in a new process.
    """
    world_size = job.world_size
    if starts_processes(world_size, isolated):
        target = with_main_classes(target, job)
    return run_on_n_ranks(target, world_size, job.device_type, isolated=isolated)


def run_on_n_ranks(
    target: Callable[[Rank], T], world_size: int, device_type: str, *, isolated: bool
) -> T:
    """Do what `run_on_ranks` does, for a target that needs no job."""
    if starts_processes(world_size, isolated):
        return local_ranks(world_size, device_type).run(target)[0]
    rank = rank_from_environment()
    if rank is None:
        return target(Rank())
    exit_with_torchrun()
    if rank.world_size == 1:
        return target(rank)
    board = failure_board(rank)
    with board.watching():
        return target(replace(rank, abort=lambda failure: board.fail(failure.message)))


def starts_processes(world_size: int, isolated: bool) -> bool:
    """Return whether the ranks will be children of this process."""
    return rank_from_environment() is None and (world_size > 1 or isolated)


def local_ranks(world_size: int, device_type: str) -> LocalRanks:
    """Return a group of ranks for this machine. They are forked on a CPU, and else spawned."""
    fork = device_type == "cpu"
    if fork:
        start_fork_server(_PRELOAD)
    return LocalRanks(world_size, expected=(UserError, LaunchError, TargetError), fork=fork)


def with_main_classes(target: Callable[[Rank], T], job: Job) -> Callable[[Rank], T]:
    """Return a target that brings the job's classes from a notebook or a script to a new rank."""
    try:
        pickled = pickle_main_classes(job.config.model, job.config.callbacks)
    except TargetError as error:
        raise UserError(str(error)) from None
    if pickled is None:
        return target
    return functools.partial(_restore_classes_and_run, pickled, target)


def _restore_classes_and_run(pickled: bytes, target: Callable[[Rank], T], rank: Rank) -> T:
    restore_main_classes(pickled)
    return target(rank)


@functools.cache
def failure_board(rank: Rank) -> FailureBoard:
    """Return this process's one `FailureBoard`, for a rank that a launcher has started."""
    from meshmoe.trainer.parallel.world import connect_store

    return FailureBoard(rank, connect_store)
