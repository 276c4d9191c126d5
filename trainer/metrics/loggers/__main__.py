"""A logger's process."""

import importlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from meshmoe.launch import stop
from meshmoe.trainer.metrics.loggers.protocol import READY, Start, Writer

_SECONDS_AS_AN_ORPHAN = 5.0  # to write what it holds, after the run has been killed


def _serve(answer: Callable[[str], None]) -> None:
    start = Start(*json.loads(sys.stdin.readline()))
    module = importlib.import_module(
        f"meshmoe.trainer.metrics.loggers.{start.config['logger']['kind']}"
    )
    writer: Writer = module.Writer(start)
    answer(READY)
    failed = True
    for line in sys.stdin:
        if not line.endswith("\n"):
            break
        if isinstance(message := json.loads(line), bool):
            failed = message
            break
        writer.write(message)
    writer.close(failed=failed)


def _leave_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(_SECONDS_AS_AN_ORPHAN)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    for number in stop.SIGNALS:  # SLURM sends them to every process; rank 0 says when to end
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_leave_with_parent, args=[int(sys.argv[1])], daemon=True).start()
    answers = os.dup(1)
    os.dup2(2, 1)  # a library's prints are no answers

    def answer(text: str) -> None:
        os.write(answers, text.encode(errors="replace") + b"\n")

    try:
        _serve(answer)
    except BrokenPipeError:
        pass
    except Exception as error:
        answer(str(error).strip().partition("\n")[0] or repr(error))


if __name__ == "__main__":
    main()
