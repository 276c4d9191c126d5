"""Sends meshmoe's output to the console, or to the application's handlers if it has any.

Every module logs to `logging.getLogger(__name__)`, which is below the logger "meshmoe". That logger
has the level INFO and a `ConsoleHandler`, which prints only as long as no other handler would
receive the records. Ranks in other processes either print for themselves or forward their records
to the parent: see `forwarded_level`.
"""

import contextlib
import errno
import logging
import os
import signal
import sys
from collections.abc import Iterator
from typing import TextIO

_package_logger = logging.getLogger("meshmoe")

# The `extra` of a warning that should be printed on stdout, in order with a run's steps.
ON_STDOUT = {"on_stdout": True}


class ConsoleFormatter(logging.Formatter):
    """Shows an INFO record as it is, and others behind "warning: " or "error: "."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if record.levelno < logging.WARNING:
            return text
        return f"{record.levelname.lower()}: {text}"


class ConsoleHandler(logging.Handler):
    """Prints INFO records to stdout and the others to stderr, unless logging is configured."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(ConsoleFormatter())

    def handle(self, record: logging.LogRecord) -> bool:
        # The base class takes a lock. Then the watchdog could not report a main thread that is
        # blocked on a full stdout.
        if _application_has_handlers():
            return False
        self.emit(record)
        return True

    def emit(self, record: logging.LogRecord) -> None:
        # Look the stream up each time: the progress bar and notebooks replace it.
        on_stdout = record.levelno < logging.WARNING or getattr(record, "on_stdout", False)
        stream = sys.stdout if on_stdout else sys.stderr
        if stream is None:  # the process was started with it closed
            return
        encoding = getattr(stream, "encoding", None) or "utf-8"
        text = self.format(record).encode(encoding, "replace").decode(encoding)
        with surviving_closed_output(stream):
            stream.write(f"{text}\n")
            stream.flush()


def install_console_handler() -> None:
    """Give the "meshmoe" logger its default handler, and its default level if it has none."""
    _package_logger.addHandler(ConsoleHandler())
    if _package_logger.level == logging.NOTSET:
        _package_logger.setLevel(logging.INFO)


def _application_has_handlers() -> bool:
    handlers = list(_package_logger.handlers)
    if _package_logger.propagate:
        handlers += logging.getLogger().handlers
    return not all(isinstance(handler, ConsoleHandler) for handler in handlers)


def prints_to_console() -> bool:
    """Return whether INFO records are printed, as they are until logging is configured."""
    return _package_logger.isEnabledFor(logging.INFO) and not _application_has_handlers()


@contextlib.contextmanager
def surviving_closed_output(stream: TextIO) -> Iterator[None]:
    """Keep a write to a closed pipe or terminal from costing a run its last checkpoint."""
    from meshmoe.launch import stop  # not at the top, to keep `import meshmoe` instant

    try:
        yield
    except BrokenPipeError:
        # Ctrl-C also ends a `tee` that reads our output. A run then saves and stops.
        if not stop.is_listening():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        signal.raise_signal(signal.SIGTERM)
    except OSError as error:
        # A terminal may close before its SIGHUP arrives, or send none.
        if error.errno != errno.EIO:
            raise
        stop.discard_closed_output()


def forwarded_level() -> int | None:
    """Return the level from which new ranks must forward records here, or None if they need not.

    A rank that inherits the real stdout prints for itself, and so can draw a progress bar. It must
    forward if logging is configured, or if `sys.stdout` has been replaced, as in a notebook.
    """
    if prints_to_console() and sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__:
        return None
    return _package_logger.getEffectiveLevel()


def send_only_to(handler: logging.Handler, level: int) -> None:
    """In a rank, replace all handlers, including any that the re-imported script has added."""
    for name in list(logging.Logger.manager.loggerDict):
        if name.partition(".")[0] == "meshmoe":
            logger = logging.getLogger(name)
            logger.handlers, logger.propagate = [], True
    _package_logger.handlers, _package_logger.propagate = [handler], False
    _package_logger.setLevel(level)


def log_forwarded(record: logging.LogRecord) -> None:
    """Handle a rank's record as if it had been logged in this process."""
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        logger.handle(record)


class _PassUp(logging.Handler):
    """Stands in for propagation to the "meshmoe" logger, but only from its level up."""

    def emit(self, record: logging.LogRecord) -> None:
        _package_logger.handle(record)


@contextlib.contextmanager
def copying_to(handler: logging.Handler) -> Iterator[None]:
    """Also give `handler` the trainer's records from INFO up, even if they are silenced."""
    logger = logging.getLogger("meshmoe.trainer")
    level, propagate = logger.level, logger.propagate
    added = [handler]
    if not logger.isEnabledFor(logging.INFO):
        # A logger's level decides whether a record is made at all. So lower it, and apply the
        # user's level on the way up instead.
        added.append(_PassUp(logger.getEffectiveLevel()))
        logger.setLevel(logging.INFO)
        logger.propagate = False
    for one in added:
        logger.addHandler(one)
    try:
        yield
    finally:
        for one in added:
            logger.removeHandler(one)
        logger.setLevel(level)
        logger.propagate = propagate
