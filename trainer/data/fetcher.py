"""Makes a rank's requests in a process of their own.

A store's client spends milliseconds of Python on each request. In the rank it would hold the GIL
for that long, and stall the thread that launches kernels. The process is only an optimisation:
until it is up, if it cannot reach the store, or once it dies, the rank makes its requests itself.
"""

import contextlib
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe

from meshmoe.launch.watchdog import waiting_for_disk
from meshmoe.trainer.data.background import MAX_REQUESTS

logger = logging.getLogger(__name__)

Request = Callable[[], bytes]  # it must be picklable

# A scheduler sends these to every process of a job, and the rank still has a step to finish.
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP


class Fetcher:
    """Runs requests in its process while that is up, and otherwise in the calling thread."""

    def __init__(self) -> None:
        self.is_up = False
        self._idle = queue.SimpleQueue[Connection]()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, probes: Sequence[Request]) -> None:
        """Start the process, without waiting. It is used once it has answered the `probes`."""
        pipes = [Pipe() for _ in range(MAX_REQUESTS)]
        descriptors = [theirs.fileno() for _, theirs in pipes]
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
            stdin=subprocess.PIPE,  # it exits when this closes, however the rank ends
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=descriptors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        for ours, theirs in pipes:
            theirs.close()
            self._idle.put(ours)
        threading.Thread(target=self._supervise, args=(process, probes), daemon=True).start()

    def stop(self) -> None:
        """End the process, if there is one."""
        self.is_up = False
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()

    def run(self, request: Request) -> bytes:
        """Return a request's result, or raise its error."""
        answer = None
        if self.is_up:
            with waiting_for_disk:
                answer = self._ask(request)
        if isinstance(answer, Exception):
            raise answer
        return request() if answer is None else answer

    def _ask(self, request: Request) -> bytes | Exception | None:
        """Return the process's answer, or None if it has ended."""
        connection = self._idle.get()
        try:
            connection.send(request)
            return connection.recv()
        except (OSError, EOFError):
            return None
        except BaseException:
            connection.close()  # or its next user would get this answer
            raise
        finally:
            self._idle.put(connection)

    def _supervise(self, process: subprocess.Popen[bytes], probes: Sequence[Request]) -> None:
        # A store that was set up in Python, such as fsspec's `memory://`, fails here.
        if all(isinstance(self._ask(probe), bytes) for probe in probes):
            self.is_up = True
        else:
            logger.debug("The fetcher's process cannot read the data, so the rank does.")
            self.stop()
        process.wait()
        self.stop()


def _serve(connection: Connection) -> None:
    with connection, contextlib.suppress(OSError, EOFError):
        while True:
            request = connection.recv()
            try:
                answer = request()
            except Exception as error:
                answer = error
            connection.send(answer)


if __name__ == "__main__":
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    for descriptor in sys.argv[1:]:
        threading.Thread(target=_serve, args=(Connection(int(descriptor)),), daemon=True).start()
    sys.stdin.read()
    os._exit(0)
