"""Runs a meshmoe command in a new process that has torch imported already.

A command in a new interpreter spends 4 s of CPU on imports, and its ranks' fork server as much
again. Here the command and its ranks are all forked from the tests' own fork server. Use `shell`
where start-up, signals or the real standard streams are the subject.
"""

import contextlib
import io
import multiprocessing.forkserver
import subprocess
from functools import partial

from meshmoe.launch.local import LocalRanks
from meshmoe.trainer.cli.main import main
from meshmoe.trainer.engine.ranks import preload_for_ranks


class _Stream(io.StringIO):
    encoding = "utf-8"


def _run(arguments, _rank):
    # multiprocessing takes a server that is not this process's child for dead, and starts another.
    server = multiprocessing.forkserver
    server.ensure_running = server._forkserver.ensure_running = lambda: None
    out, errors = _Stream(), _Stream()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        try:
            status = main(arguments)
        except SystemExit as exit:
            status = exit.code or 0
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), errors.getvalue())


def warm(*arguments):
    """Run `meshmoe ARGUMENTS`, and return its status and what it and its ranks' loggers print."""
    preload_for_ranks(2)
    return LocalRanks(1).run(partial(_run, [str(argument) for argument in arguments]))[0]
