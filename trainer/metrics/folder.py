"""A run's folder: its files, its lock and its identity."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import secrets
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from meshmoe.launch.watchdog import waiting_for_disk
from meshmoe.trainer.errors import UserError

CONFIG, LOG, METRICS, IDENTITY = "config.yaml", "train.log", "metrics.jsonl", "run.json"
UNDONE, LOCK = "metrics.undone.jsonl", ".lock"
SUBMITTED, REQUEUED = "slurm.json", ".requeued"
SWEPT = ".swept"  # in a sweep's folder: the keys after which its jobs are named

_SECONDS_TO_DIE = 5.0  # for the ranks of a command that has just been killed
_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP


def require_usable(run_dir: str | None, *, has_checkpoints: bool) -> None:
    """Refuse a folder that cannot be written, or in which another's files would be overwritten."""
    folder = Path(run_dir or "runs").absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"run_dir: {existing} is not a folder that can be written. Choose another.")
    if run_dir is None or has_checkpoints or (folder / IDENTITY).exists():
        return
    for name in (CONFIG, METRICS):
        if (folder / name).exists():
            raise UserError(f"run_dir: the run would overwrite {folder / name}. Choose another.")


def create(run_dir: str | None, suffix: str = "") -> Path:
    """Only one rank calls this. Runs that start in the same second get folders of their own."""
    try:
        if run_dir is not None:
            Path(run_dir).mkdir(parents=True, exist_ok=True)
            return Path(run_dir).absolute()
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S") + suffix
        for attempt in itertools.count(1):
            folder = Path("runs", stamp if attempt == 1 else f"{stamp}_{attempt}")
            try:
                folder.mkdir(parents=True)
                break
            except FileExistsError:
                continue
        return folder.absolute()
    except OSError as error:
        raise UserError(f"run_dir: cannot make {error.filename}: {error.strerror}.") from None


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = error.filename or f"in {folder}"
        raise UserError(f"Cannot write {where}: {error.strerror}.") from None


@contextlib.contextmanager
def locked(folder: Path, key: str = "run_dir", user: str = "a run") -> Iterator[bool]:
    """Yields false where the file system has no locks. The kernel frees a dead process's."""
    with writing_to(folder):
        file = (folder / LOCK).open("a+b", buffering=0)
    with file:
        deadline, held = time.monotonic() + _SECONDS_TO_DIE, False
        while not held:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = True
            except OSError as error:
                if error.errno in _NO_LOCKS:
                    break
                if time.monotonic() > deadline:
                    holder = (folder / LOCK).read_text(errors="replace").strip() or "unknown"
                    raise UserError(
                        f"{key}: {folder} is in use by {user} that is still going ({holder}). "
                        f"Stop that, or choose another {key}."
                    ) from None
                time.sleep(0.1)
        with contextlib.suppress(OSError):  # only for the message above
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        yield held


@waiting_for_disk
def replace_file(path: Path, content: bytes) -> None:
    """A crash leaves the old content or the new."""
    aside = path.with_name(f".{path.name}.new")
    with aside.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    aside.replace(path)


def identity(folder: Path, known: str | None) -> tuple[str, bool]:
    """The run's wandb id, and whether it is new. It is on disk before anything is logged."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((folder / IDENTITY).read_bytes())["wandb_id"]), False
    run_id = known or secrets.token_hex(6)
    replace_file(folder / IDENTITY, json.dumps({"wandb_id": run_id}).encode() + b"\n")
    return run_id, known is None


def rewind_metrics(folder: Path, step: int) -> None:
    """Move the rows after `step`, which will be run again, and a line that a crash cut short."""

    def stays(line: bytes) -> bool:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return line.endswith(b"\n") and json.loads(line)["step"] <= step
        return False

    path = folder / METRICS
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    if undone := [line.rstrip(b"\n") + b"\n" for line in lines if not stays(line)]:
        with (folder / UNDONE).open("ab") as file:
            file.writelines(undone)
        replace_file(path, b"".join(line for line in lines if stays(line)))
