"""Who a process is among its peers, and how its failure is worded."""

import os
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

# Exceptions of these kinds carry a message for the user, and need no traceback.
Expected = tuple[type[BaseException], ...]


class Failure(NamedTuple):
    message: str
    lasting: bool = False  # new ranks would meet it again
    silent: tuple[int, ...] = ()  # ranks that hung, and could not give their stacks


def _abort_alone(failure: Failure) -> NoReturn:
    print(f"error: {failure.message}", file=sys.stderr, flush=True)
    os._exit(1)


@dataclass(frozen=True)
class Rank:
    index: int = 0
    world_size: int = 1
    local_index: int = 0
    local_size: int = 1
    # Where the ranks meet. None: as the launcher's environment says, or nowhere for a lone process.
    address: tuple[str, int] | None = None
    # Rank 0's, and already bound, so no other run can take the port in between.
    listener: socket.socket | None = None
    # Ends the whole run, from any thread.
    abort: Callable[[Failure], None] = _abort_alone


class LaunchError(Exception):
    """The message is all that there is to show."""


class RankFailure(LaunchError):
    """A rank ended the run."""

    def __init__(self, message: str, lasting: bool = False) -> None:
        super().__init__(message)
        self.lasting = lasting


def describe_failure(error: BaseException, rank: Rank, expected: Expected) -> str:
    if isinstance(error, expected):
        return str(error)
    return f"rank {rank.index} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
