"""A rank's position among its peers, and the errors with which it can end a run."""

import logging
import os
import socket
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

logger = logging.getLogger(__name__)

# Exceptions of these types carry a message for the user, and are shown without a traceback.
ExpectedErrors = tuple[type[BaseException], ...]


class Failure(NamedTuple):
    """Why a rank is ending the run."""

    message: str
    permanent: bool = False  # restarted ranks would fail in the same way
    unresponsive: tuple[int, ...] = ()  # ranks that hung, and could not report their stacks


def _log_and_exit(failure: Failure) -> NoReturn:
    try:
        logger.error(failure.message)
    finally:
        os._exit(1)


@dataclass(frozen=True)
class Rank:
    """One process of a run. The defaults describe a single process with no peers.

    The first four fields are torchrun's RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE.
    """

    index: int = 0
    world_size: int = 1
    local_index: int = 0
    local_size: int = 1
    # The rendezvous address if meshmoe started the ranks. A launcher's is in the environment.
    address: tuple[str, int] | None = None
    # On rank 0, a socket already bound to `address`, so that no other run can take the port.
    listener: socket.socket | None = None
    # Ends the run on all ranks. It may be called from any thread.
    abort: Callable[[Failure], None] = _log_and_exit


class LaunchError(Exception):
    """The ranks could not be started or connected. It is shown without a traceback."""


class RankFailure(LaunchError):
    """A rank ended the run. If the failure is `permanent`, a restart would not help."""

    def __init__(self, message: str, permanent: bool = False) -> None:
        super().__init__(message)
        self.permanent = permanent


def describe_failure(error: BaseException, rank: Rank, expected: ExpectedErrors) -> str:
    """Return an expected error's message, or else the rank's number and the traceback."""
    if isinstance(error, expected):
        return str(error)
    return f"rank {rank.index} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
