"""Rank 0's end: hands rows to a logger's process, and never waits for it before the run is over."""

import contextlib
import json
import os
import queue
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from meshmoe.launch import stop
from meshmoe.trainer.metrics.loggers.protocol import READY, Start

_SECONDS_TO_START = 120.0  # imports from a cluster's file system can take a minute
_SECONDS_TO_FINISH = 45.0  # and a third of that where an error is waiting to be shown
_MOST_WAITING_ROWS = 100_000
_SAFE = "metrics.jsonl has every row"


class Relay:
    def __init__(self, start: Start, say: Callable[[str], None]) -> None:
        self._kind, self._say = start.config["logger"]["kind"], say
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        self._over = False
        self._thread = threading.Thread(target=self._serve, args=[start], daemon=True)
        self._thread.start()

    def write(self, row: Mapping[str, Any]) -> None:
        if self._lines.qsize() >= _MOST_WAITING_ROWS:
            self._give_up("it takes no more rows")
        if not self._over:
            self._lines.put(json.dumps(row))

    def close(self, *, failed: bool) -> None:
        self._lines.put(json.dumps(failed))
        self._lines.put(None)
        self._thread.join(seconds := _SECONDS_TO_FINISH / (3 if failed else 1))
        if self._thread.is_alive():
            sync = "; `wandb sync` uploads what it has written" * (self._kind == "wandb")
            self._give_up(f"it did not finish within {seconds:g} s{sync}")

    def _serve(self, start: Start) -> None:
        try:
            cause = self._begin(start)
            if cause and self._kind == "wandb" and not self._over:
                first, cause = cause, self._begin(start._replace(offline=True))
                if not cause:
                    self._say(f"warning: wandb logs offline, for `wandb sync` to upload: {first}")
            if cause := cause or self._feed():
                self._give_up(cause)
        except OSError as error:
            self._give_up(str(error))
        finally:
            self._kill()

    def _begin(self, start: Start) -> str | None:
        """Returns what went wrong, if anything."""
        self._kill()
        path = os.pathsep.join(entry for entry in sys.path if entry)
        # In a session of its own it has no terminal at which to ask for a key.
        with stop.held_back():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "meshmoe.trainer.metrics.loggers", str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "PYTHONPATH": path},
                start_new_session=True,
            )
        self._send(json.dumps(start))
        assert self._process.stdout is not None
        if not select.select([self._process.stdout], [], [], _SECONDS_TO_START)[0]:
            return f"it did not start within {_SECONDS_TO_START:g} s"
        return None if (answer := self._answer()) == READY else answer or "its process died"

    def _feed(self) -> str | None:
        assert self._process is not None
        while (line := self._lines.get()) is not None and self._send(line):
            pass
        return self._answer() or ("its process died" if self._process.wait() else None)

    def _send(self, line: str) -> bool:
        assert self._process is not None and self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(line.encode() + b"\n")
            self._process.stdin.flush()
            return True
        return False

    def _answer(self) -> str:
        assert self._process is not None and self._process.stdout is not None
        return self._process.stdout.readline().decode().strip()

    def _give_up(self, cause: str) -> None:
        if not self._over:
            self._over = True
            self._say(f"warning: {self._kind} gets no more of this run, and {_SAFE}: {cause}")
        self._kill()

    def _kill(self) -> None:
        if self._process is not None and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
