"""The one place where an exception becomes an error message and an exit status.

It wraps each of meshmoe's processes: the command line, and the tasks of a submitted SLURM job.
The message is written straight to stderr, as Python's traceback would be, and is not logged. It
must appear even if a user's module redirects logging, and a sweep looks for it in a job's log.
"""

import os
import signal
import sys
from collections.abc import Callable

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.rank import LaunchError, describe_failure
from meshmoe.trainer.errors import UserError

_SHOWN_WITHOUT_TRACEBACK = UserError, LaunchError


def exit_status(command: Callable[[], int]) -> int:
    """Run `command` and return its exit status. An unexpected exception keeps its traceback."""
    rank = rank_from_environment()
    try:
        return command()
    except KeyboardInterrupt:
        if rank is None or rank.index == 0:
            sys.stderr.write("\nInterrupted.\n")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        # Python flushes stdout once more at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if rank is not None and rank.world_size > 1:
            # All ranks may hit the same error. They agree through the store on one that shows it.
            from meshmoe.trainer.engine.ranks import failure_board

            message = describe_failure(error, rank, _SHOWN_WITHOUT_TRACEBACK)
            failure_board(rank).fail(message)
        if not isinstance(error, _SHOWN_WITHOUT_TRACEBACK):
            raise
        sys.stderr.write(f"error: {error}\n")
        return 1
