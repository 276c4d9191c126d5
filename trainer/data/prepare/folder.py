"""The folder that a corpus is written to: on a file system, or in a bucket.

In both, a file appears whole or not at all. So a killed task leaves no partial file, and a task
that runs twice at once only replaces each file with the same bytes.
"""

import abc
import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import lock_folder
from meshmoe.trainer.lease import LOCK
from meshmoe.trainer.stores import Location, abort_uploads, requesting, require_writable

if TYPE_CHECKING:
    from upath import UPath

WORK = ".parts"  # the subfolder for all that is deleted once the corpus is finished


class NewFile(Protocol):
    """A file that gets its name only when it is committed."""

    def write(self, data: bytes | memoryview) -> None: ...
    def commit(self) -> None: ...
    def discard(self) -> None: ...


class Folder(abc.ABC):
    """What `prepare` needs of its output. A failure is an `OSError`."""

    path: Location

    def __str__(self) -> str:
        return str(self.path)

    @abc.abstractmethod
    def require_writable(self) -> None:
        """Refuse a folder that cannot be written."""

    @abc.abstractmethod
    def lock(self) -> contextlib.AbstractContextManager[bool]:
        """Keep other commands that lock the folder out. Yield False if it has no locks."""

    @abc.abstractmethod
    def sizes(self, subfolder: str = "") -> dict[str, int]:
        """Return the size of each entry that is not hidden, by name."""

    @abc.abstractmethod
    def read(self, names: Sequence[str]) -> list[bytes | None]:
        """Return the contents of some small files, with None for each that is missing."""

    @abc.abstractmethod
    def open(self, name: str) -> NewFile:
        """Start a file, which will replace any other of that name."""

    @abc.abstractmethod
    def create(self, name: str, content: bytes) -> None:
        """Write a file unless it exists. Of several processes, the first wins."""

    @abc.abstractmethod
    def remove(self, names: Sequence[str]) -> None:
        """Delete those of the files that exist."""

    @abc.abstractmethod
    def clear_abandoned(self, selects: Callable[[str], bool]) -> None:
        """Delete what killed processes have left of uncommitted files with the selected names."""

    @abc.abstractmethod
    def remove_work(self) -> None:
        """Delete the `WORK` subfolder and any lock."""

    def write(self, name: str, content: bytes) -> None:
        """Write or replace a file."""
        file = self.open(name)
        try:
            file.write(content)
            file.commit()
        finally:
            file.discard()


def open_folder(path: Location) -> Folder:
    """Return the folder at a path or a URL. It need not exist."""
    if not isinstance(path, Path):
        return _Bucket(path)
    if os.path.isfile(path := path.expanduser()):  # noqa: PTH113 (`is_file` may raise)
        raise UserError(f"--out: {path} is a file. Give a folder.")
    return _LocalFolder(path)


class _LocalFile:
    def __init__(self, folder: Path, name: str) -> None:
        (folder / WORK).mkdir(parents=True, exist_ok=True)
        self._path = folder / name
        self._temporary = folder / WORK / f".{self._path.name}.{secrets.token_hex(4)}"
        self._file = self._temporary.open("wb")

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)

    def commit(self, *, exclusive: bool = False) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()
        if not exclusive:
            self._temporary.replace(self._path)
            return
        try:
            self._path.hardlink_to(self._temporary)  # atomic on NFS too
        except OSError:  # it exists, or this file system has no hard links
            if not self._path.exists():
                self._temporary.replace(self._path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            self._temporary.unlink()


class _LocalFolder(Folder):
    path: Path

    def __init__(self, path: Path) -> None:
        self.path = path

    def require_writable(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path, os.W_OK):
            raise UserError(f"--out: {self.path} cannot be written: Permission denied.")

    def lock(self) -> contextlib.AbstractContextManager[bool]:
        return lock_folder(self.path, "--out", "a command")

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        found = {}
        with contextlib.suppress(FileNotFoundError):
            for path in (self.path / subfolder).iterdir():
                if not path.name.startswith("."):
                    with contextlib.suppress(FileNotFoundError):  # another task has removed it
                        found[path.name] = path.stat().st_size
        return found

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        contents: list[bytes | None] = []
        for name in names:
            try:
                contents.append((self.path / name).read_bytes())
            except FileNotFoundError:
                contents.append(None)
        return contents

    def open(self, name: str) -> _LocalFile:
        return _LocalFile(self.path, name)

    def create(self, name: str, content: bytes) -> None:
        file = self.open(name)
        try:
            file.write(content)
            file.commit(exclusive=True)
        finally:
            file.discard()

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def clear_abandoned(self, selects: Callable[[str], bool]) -> None:
        with contextlib.suppress(FileNotFoundError):
            for path in (self.path / WORK).iterdir():
                if path.name.startswith(".") and selects(path.stem[1:]):
                    path.unlink(missing_ok=True)

    def remove_work(self) -> None:
        shutil.rmtree(self.path / WORK, ignore_errors=True)
        self.remove([LOCK])


class _Upload:
    def __init__(self, path: "UPath") -> None:
        self._path = path
        with requesting(path):
            self._file = path.fs.open(path.path, "wb")

    def write(self, data: bytes | memoryview) -> None:
        with requesting(self._path):
            self._file.write(memoryview(data).cast("B"))  # fsspec takes `len` for the size

    def commit(self) -> None:
        with requesting(self._path):
            self._file.close()

    def discard(self) -> None:
        if not self._file.closed:
            with contextlib.suppress(OSError), requesting(self._path):
                try:
                    self._file.discard()
                finally:
                    self._file.closed = True  # or the garbage collector would commit it


class _Bucket(Folder):
    path: "UPath"

    def __init__(self, path: "UPath") -> None:
        self.path = path

    @contextlib.contextmanager
    def _requesting(self, name: str = "") -> Iterator[tuple[Any, str]]:
        """Yield the file system, with nothing cached, and its name for a file of the folder."""
        path = self.path / name if name else self.path
        with requesting(path):
            path.fs.invalidate_cache()
            yield path.fs, path.path

    def require_writable(self) -> None:
        require_writable("--out", self.path)

    def lock(self) -> contextlib.AbstractContextManager[bool]:
        return contextlib.nullcontext(False)

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        try:
            with self._requesting(subfolder) as (fs, path):
                entries = {entry["name"]: entry for entry in fs.ls(path, detail=True)}
        except FileNotFoundError:
            return {}
        names = ((name[len(path) :].strip("/"), entry) for name, entry in entries.items())
        return {name: entry["size"] or 0 for name, entry in names if name and name[0] != "."}

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        if not names:
            return []
        with self._requesting() as (fs, _):
            paths, ends = [(self.path / name).path for name in names], [None] * len(names)
            # Unlike `cat`, this takes no name for a glob. It returns each error in its place.
            contents = fs.cat_ranges(paths, ends, ends)
            for content in contents:
                if isinstance(content, Exception) and not isinstance(content, FileNotFoundError):
                    raise content
        return [content if isinstance(content, bytes) else None for content in contents]

    def open(self, name: str) -> NewFile:
        return _Upload(self.path / name)

    def create(self, name: str, content: bytes) -> None:
        try:
            with self._requesting(name) as (fs, path):
                fs.pipe_file(path, content, mode="create")
        except OSError:  # the stores have many errors for a lost race, and some have no such write
            if self.read([name]) == [None]:
                self.write(name, content)

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError), self._requesting(name) as (fs, path):
                fs.rm_file(path)

    def clear_abandoned(self, selects: Callable[[str], bool]) -> None:
        abort_uploads(self.path, selects)

    def remove_work(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._requesting(WORK) as (fs, path):
            if names := fs.find(path):
                fs.rm(names)
