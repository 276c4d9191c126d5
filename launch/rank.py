"""Who a process is among its peers, and how its failure is worded."""

import socket
import traceback
from dataclasses import dataclass

# Exceptions of these kinds carry a message for the user, and need no traceback.
Expected = tuple[type[BaseException], ...]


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


class RankFailure(Exception):
    """A rank ended the run. The message is all that there is to show."""


def describe_failure(error: BaseException, rank: Rank, expected: Expected) -> str:
    if isinstance(error, expected):
        return str(error)
    return f"rank {rank.index} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
