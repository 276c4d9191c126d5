"""`meshmoe COMMAND ...`: the one place where an error becomes a message and an exit status."""

import importlib
import importlib.metadata
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from meshmoe.trainer.errors import UserError, nearest

COMMANDS = {
    "doctor": "check and time this machine's kernels and collectives",
    "train": "train a model; -m sweeps",
    "verify": "run a few steps in this layout and in one process, and compare them",
    "plan": "rank the layouts of a model on a cluster, by memory and speed",
    "prepare": "tokenise a corpus of text, JSON, CSV, Parquet or conversations",
    "checkpoint": "inspect a checkpoint, export it as a Hugging Face model, or split and merge it",
    "generate": "continue a prompt with a checkpoint",
    "report": "draw runs, or a sweep, on one HTML page",
}


def main(argv: Sequence[str] | None = None) -> int:
    from meshmoe.launch.stop import SIGNALS

    for number in set(SIGNALS) - {signal.SIGINT}:
        signal.signal(number, _terminated)
    return exit_status(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv)))


def exit_status(command: Callable[[], int]) -> int:
    from meshmoe.launch.launcher import rank_from_environment
    from meshmoe.launch.rank import LaunchError, describe_failure

    rank = rank_from_environment()
    try:
        return command()
    except KeyboardInterrupt:
        if rank is None or rank.index == 0:
            print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        expected = UserError, LaunchError
        if rank is not None and rank.world_size > 1:
            from meshmoe.trainer.engine.ranks import failure_board

            failure_board(rank).fail(f"error: {describe_failure(error, rank, expected)}")
        if not isinstance(error, expected):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: meshmoe COMMAND ...\n")
        print(*(f"  {name:<12}{does}" for name, does in COMMANDS.items()), sep="\n")
        print("\n`meshmoe COMMAND --help` says what it takes.")
        return 0
    if argv[0] == "--version":
        print("meshmoe", importlib.metadata.version("meshmoe"))
        return 0
    if argv[0] not in COMMANDS:
        choices = " or ".join(nearest(argv[0], COMMANDS) or COMMANDS)
        raise UserError(f"Unknown command '{argv[0]}'. Did you mean {choices}?")
    if argv[0] == "train":
        from meshmoe.launch.torchrun import fork_the_rank

        fork_the_rank()
    return importlib.import_module(f"meshmoe.trainer.cli.{argv[0]}").main(argv[1:])


def _terminated(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)
