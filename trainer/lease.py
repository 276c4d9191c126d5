"""An exclusive lease on a folder in an object store, which has no locks.

The lease is the highest-numbered file in the folder's `.lock/`, and its holder rewrites it every
few seconds. A newcomer watches that file. If it changes, the folder is in use. If it does not, the
newcomer creates the next number with a conditional write, which only one process can win. No
clocks are compared. A holder that was only cut off finds that it has lost when it next renews.
A released lease stays as a record, so that its number is never used again.
"""

import contextlib
import json
import logging
import os
import secrets
import socket
import threading
import time
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import psutil

from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import children, os_errors

if TYPE_CHECKING:
    from upath import UPath

logger = logging.getLogger(__name__)

LOCK = ".lock"
_RENEWAL_SECONDS, _EXPIRY_SECONDS, _POLL_SECONDS = 5.0, 30.0, 0.5


class InUse(Exception):
    """Another process holds the folder. The message names it."""


def _process_table() -> str:
    """Identify where a process id is valid. Containers may share a host's name."""
    namespace = Path("/proc/self/ns/pid")
    return f"{psutil.boot_time()} {namespace.stat().st_ino if namespace.exists() else ''}"


def _has_exited(holder: dict[str, Any]) -> bool:
    here = holder.get("host") == socket.gethostname() and holder.get("table") == _process_table()
    try:
        return here and psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _newest(folder: "UPath") -> tuple[int, dict[str, Any] | None]:
    """Return the number and the content of the lease, or 0 and None if there is none."""
    while numbers := [int(one.name) for one in children(folder / LOCK) if one.name.isdecimal()]:
        file = folder / LOCK / str(max(numbers))
        with contextlib.suppress(FileNotFoundError), os_errors(file):  # it was just released
            return max(numbers), json.loads(file.fs.cat_file(file.path))
    return 0, None


def _wait_until_free(folder: "UPath") -> int:
    """Return the number of the folder's last lease once it has expired, or raise `InUse`."""
    first, started = _newest(folder), time.monotonic()
    number, holder = first
    announced = False
    while holder is not None and not (holder.get("released") or _has_exited(holder)):
        name = f"process {holder.get('pid')} on {holder.get('host')}"
        if (number, holder) != first:
            raise InUse(name)
        if (waited := time.monotonic() - started) > _EXPIRY_SECONDS:
            break
        if waited > _RENEWAL_SECONDS + 1 and not announced:
            logger.info("Waiting for the lock of %s on %s to expire.", name, folder)
            announced = True
        time.sleep(_POLL_SECONDS)
        number, holder = _newest(folder)
    return number


class Lease:
    """Holds a folder while it is entered. Entering raises `InUse` or an `OSError`."""

    def __init__(self, folder: "UPath", *, leaves_record: bool) -> None:
        """A folder that is written only once needs no record of the lease afterwards."""
        self._folder, self._leaves_record = folder, leaves_record
        self._number = self._renewals = 0
        self._holder: dict[str, Any] = {
            "token": secrets.token_hex(8),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "table": _process_table(),
        }
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="lease", daemon=True)
        self.lost: str | None = None  # a message, once another process has taken over

    def __enter__(self) -> Self:
        while True:
            self._number = _wait_until_free(self._folder) + 1
            try:
                self._write("create")
            except OSError:  # stores have different errors for a write that has lost the race
                if _newest(self._folder)[0] < self._number:
                    raise
            if self._is_ours():
                break
        for older in children(self._folder / LOCK):
            if older.name.isdecimal() and int(older.name) < self._number:
                self._delete(older.name)
        self._thread.start()
        return self

    def require_held(self) -> None:
        """Ask the store whether the lease still holds. Call it before a write that could harm."""
        if not self.lost and not self._is_ours():
            self.lost = f"{self._folder} has been taken over by another run, or was deleted"
        if self.lost:
            raise UserError(self.lost)

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._released.set()
        self._thread.join(_RENEWAL_SECONDS)  # if the store is down, the lease expires by itself

    def _renew(self) -> None:
        with contextlib.suppress(UserError, OSError):
            while not self._released.wait(_RENEWAL_SECONDS):
                with contextlib.suppress(OSError):  # an outage is for the saves to report
                    self.require_held()
                    self._write("overwrite")
            self.require_held()
            if self._leaves_record:
                self._holder["released"] = True
                self._write("overwrite")
            else:
                self._delete(str(self._number))

    def _is_ours(self) -> bool:
        number, holder = _newest(self._folder)
        return number == self._number and (holder or {}).get("token") == self._holder["token"]

    def _write(self, mode: str) -> None:
        file, self._renewals = self._folder / LOCK / str(self._number), self._renewals + 1
        content = json.dumps(self._holder | {"renewals": self._renewals}).encode()
        with os_errors(file):
            file.fs.pipe_file(file.path, content, mode=mode)

    def _delete(self, name: str) -> None:
        file = self._folder / LOCK / name
        with contextlib.suppress(FileNotFoundError), os_errors(file):
            file.fs.rm_file(file.path)
