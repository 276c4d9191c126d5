"""Keeps the small files of a run in an object store up to date, from a local working folder.

A store cannot append, so rank 0 writes its metrics and logs to a local disk. A thread uploads those
that have changed, and so does each save before its checkpoint becomes visible.
"""

import contextlib
import hashlib
import shutil
import tempfile
import threading
import time
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Self

from meshmoe.trainer.cache import cache_folder
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import writing_to
from meshmoe.trainer.lease import Lease
from meshmoe.trainer.metrics.folder import IDENTITY, LOG, METRICS, UNDONE
from meshmoe.trainer.stores import os_errors, reading_from, requesting

if TYPE_CHECKING:
    from upath import UPath

_CONTINUED = IDENTITY, LOG, METRICS, UNDONE  # the files that a resumed run reads or appends to
_WANDB = "wandb"  # large, and wanted only of an offline run, so it is sent once at the end
_INTERVAL_SECONDS = 30.0
_MAX_BUSY_FRACTION = 0.05  # as the files grow, they are sent less often
_SECONDS_AFTER_A_FAILURE = 10.0


class Mirror:
    """While it is entered, `local` is a working copy of a run's folder, whose `lease` we hold."""

    def __init__(self, remote: "UPath", lease: Lease) -> None:
        self.remote, self.lease = remote, lease
        self._parent = (
            cache_folder() / "runs" / hashlib.sha256(str(remote).encode()).hexdigest()[:16]
        )
        self._sent: dict[Path, tuple[int, int]] = {}
        self._sending, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._upload_often, name="mirror", daemon=True)

    def __enter__(self) -> Self:
        shutil.rmtree(self._parent, ignore_errors=True)  # what a killed attempt left
        with writing_to(self._parent):
            self._parent.mkdir(parents=True, exist_ok=True)
            self.local = Path(tempfile.mkdtemp(dir=self._parent), self.remote.name)
            self.local.mkdir(exist_ok=True)
        for name in _CONTINUED:
            try:
                with reading_from(self.remote / name):
                    self.remote.fs.get_file((self.remote / name).path, str(self.local / name))
            except FileNotFoundError:
                (self.local / name).unlink(missing_ok=True)
        self._sent = self._changed(last=False)
        self._thread.start()
        return self

    def require_lease(self) -> None:
        """Raise a `UserError` if another run has taken the folder."""
        self.lease.require_held()

    def upload(self, *, last: bool = False) -> None:
        """Send the files that have changed, while the folder is still ours."""
        with self._sending:
            for file, version in self._changed(last=last).items():
                self.require_lease()
                target = self.remote / file.relative_to(self.local).as_posix()
                with os_errors(target):
                    target.fs.pipe_file(target.path, file.read_bytes())
                self._sent[file] = version
            self.require_lease()  # an upload may have waited through an outage

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._closed.set()
        if error is not None:  # the store may be what has failed, so the wait is short
            self._thread.join(_SECONDS_AFTER_A_FAILURE)
            return
        with writing_to(self.remote), requesting(self.remote):
            self._thread.join()
            self.upload(last=True)
        shutil.rmtree(self._parent, ignore_errors=True)

    def _upload_often(self) -> None:
        seconds, is_last = 1.0, False  # the first is early, so that the config appears
        while not is_last:
            is_last, started = self._closed.wait(seconds), time.monotonic()
            with contextlib.suppress(OSError, UserError):  # the next save reports it
                self.upload(last=is_last)
            busy = time.monotonic() - started
            seconds = max(_INTERVAL_SECONDS, min(busy / _MAX_BUSY_FRACTION, 600))

    def _changed(self, *, last: bool) -> dict[Path, tuple[int, int]]:
        files = [one for one in self.local.iterdir() if one.name != _WANDB]
        files += self.local.glob(f"{_WANDB}/offline-run-*") if last else []
        versions = {}
        for file in (one for top in files for one in (top, *top.rglob("*"))):
            if file.is_file() and not file.name.endswith(".new"):
                status = file.stat()
                versions[file] = status.st_size, status.st_mtime_ns
        return {file: now for file, now in versions.items() if self._sent.get(file) != now}
