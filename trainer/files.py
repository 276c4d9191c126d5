"""Writes files safely: atomic replacement, a folder lock, and errors that name the file."""

import contextlib
import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from meshmoe.launch.watchdog import waiting_for_disk
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.lease import LOCK, InUse, Lease
from meshmoe.trainer.stores import Location, os_errors

if TYPE_CHECKING:
    from upath import UPath

_LOCK_WAIT_SECONDS = 5.0  # the ranks of a command that was just killed need a moment to exit
_LOCKS_UNSUPPORTED = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP


@contextlib.contextmanager
def writing_to(folder: Location) -> Iterator[None]:
    """Turn an `OSError` into a `UserError` that names the file, or else `folder`."""
    try:
        with os_errors(folder):
            yield
    except OSError as error:
        where = error.filename or f"in {folder}"
        raise UserError(f"Cannot write {where}: {error.strerror}.") from None


@waiting_for_disk
def replace_file(path: Location, content: bytes) -> None:
    """Write a file atomically: a crash leaves either the old content or the new."""
    if not isinstance(path, Path):  # a store replaces an object atomically
        with os_errors(path):
            path.fs.pipe_file(path.path, content)
        return
    temporary = path.with_name(f".{path.name}.new")
    with temporary.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


@contextlib.contextmanager
def lock_folder(folder: Path, key: str = "run_dir", user: str = "a run") -> Iterator[bool]:
    """Hold an exclusive lock on a folder, or raise `UserError` if another process has it.

    Yields False if the file system has no locks. The kernel releases the lock when its process
    dies, so it is never stale. The error names the setting `key`, and calls the holder `user`.
    """
    with writing_to(folder):
        file = (folder / LOCK).open("a+b", buffering=0)
    with file:
        try:
            held = _acquire(file)
        except TimeoutError:
            holder = (folder / LOCK).read_text(errors="replace").strip() or "unknown"
            raise _in_use(folder, key, user, holder) from None
        with contextlib.suppress(OSError):  # the content only serves the message above
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        yield held


@contextlib.contextmanager
def lease_folder(folder: "UPath", *, is_output: bool = False) -> Iterator[Lease]:
    """Do what `lock_folder` does, in an object store. The lease expires if its process dies."""
    key, user = ("OUT", "a command") if is_output else ("run_dir", "a run")
    with contextlib.ExitStack() as stack:
        try:
            with writing_to(folder), waiting_for_disk:
                lease = stack.enter_context(Lease(folder, leaves_record=not is_output))
        except InUse as holder:
            raise _in_use(folder, key, user, str(holder)) from None
        yield lease


def _in_use(folder: Location, key: str, user: str, holder: str) -> UserError:
    return UserError(
        f"{key}: {folder} is in use by {user} that is still going ({holder}). "
        f"Stop that, or choose another {key}."
    )


def _acquire(file: BinaryIO) -> bool:
    """Lock the file and return True, or return False if it cannot be locked by anyone."""
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if error.errno in _LOCKS_UNSUPPORTED:
                return False
            if time.monotonic() > deadline:
                raise TimeoutError from error
            time.sleep(0.1)
