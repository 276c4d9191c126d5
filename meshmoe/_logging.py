"""Shows meshmoe's log records on the console, unless the application has configured logging."""

import logging
import sys


class ConsoleHandler(logging.Handler):
    """Prints INFO records to stdout, and warnings and errors to stderr with their level."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers:  # the record propagates to the application's handlers
            return
        if record.levelno < logging.WARNING:
            print(record.getMessage(), flush=True)
        else:
            print(f"{record.levelname.lower()}: {record.getMessage()}", file=sys.stderr, flush=True)


def install_console_handler() -> None:
    logger = logging.getLogger("meshmoe")
    logger.addHandler(ConsoleHandler())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
