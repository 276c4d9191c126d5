"""The entry point of `meshmoe COMMAND ...`, which imports the command's module and runs it."""

import atexit
import gc
import importlib
import importlib.metadata
import io
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from meshmoe.launch import stop
from meshmoe.trainer.errors import UserError, nearest
from meshmoe.trainer.run.exit_status import exit_status

COMMANDS = {
    "doctor": "check and time this machine's kernels and collectives",
    "train": "train a model, or with -m a sweep of them",
    "verify": "run a few steps in this layout and in one process, and compare them",
    "plan": "rank the layouts of a model on a cluster, by memory and speed",
    "prepare": "tokenise a corpus of text, JSON, CSV, Parquet or conversations",
    "checkpoint": "inspect, export, average, split or merge checkpoints",
    "eval": "score a checkpoint or a hub model: its held-out loss, and lm-eval's tasks",
    "generate": "continue a prompt with a checkpoint",
    "report": "plot runs, or a sweep, on one HTML page",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return the exit status."""
    for number in set(stop.SIGNALS) - {signal.SIGINT}:
        signal.signal(number, _exit_on_signal)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # a config may hold any character
    atexit.register(gc.freeze)  # or shutdown spends over a second collecting torch's objects
    arguments = list(sys.argv[1:] if argv is None else argv)
    return exit_status(lambda: _dispatch(arguments))


def _exit_on_signal(number: int, frame: object) -> NoReturn:
    """Exit through an exception, so that `finally` blocks stop the ranks and remove files."""
    raise SystemExit(128 + number)


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: meshmoe COMMAND ...\n")
        for name, description in COMMANDS.items():
            print(f"  {name:<12}{description}")
        print("\n`meshmoe COMMAND --help` lists a command's arguments.")
        return 0
    command, *arguments = argv
    if command == "--version":
        print("meshmoe", importlib.metadata.version("meshmoe"))
        return 0
    if command not in COMMANDS:
        choices = " or ".join(nearest(command, COMMANDS) or COMMANDS)
        raise UserError(f"Unknown command '{command}'. Did you mean {choices}?")
    if command == "train":
        from meshmoe.launch.torchrun import fork_rank_from_proxy

        fork_rank_from_proxy()  # before the command's imports, which may start threads
    return importlib.import_module(f"meshmoe.trainer.cli.{command}").main(arguments)
