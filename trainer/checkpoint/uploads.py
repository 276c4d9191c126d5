"""Makes a folder in an object store whole or absent, although the store cannot rename it.

The folder is written under its real name, after a marker that says that it is unfinished. The
marker is deleted last. A checkpoint also counts as finished once it has its manifest, so a marker
that a stalled writer sends late cannot hide one.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from meshmoe.trainer.checkpoint.format import MANIFEST
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import lease_folder, replace_file, writing_to
from meshmoe.trainer.lease import LOCK
from meshmoe.trainer.stores import (
    MARKER,
    Location,
    abort_uploads,
    children,
    in_parallel,
    is_url,
    requesting,
    require_writable,
)

if TYPE_CHECKING:
    from upath import UPath


def is_unfinished(folder: Location) -> bool:
    """Return whether a folder is still being written or deleted, or was when its writer died."""
    with requesting(folder):
        if (folder / MANIFEST).exists():
            return False
        names = [one.name for one in children(folder)]
    # Some stores go on listing a folder after its last file has been deleted.
    return MARKER in names or (not names and is_url(folder))


def mark_unfinished(folder: "UPath") -> None:
    replace_file(folder / MARKER, b"")


def mark_finished(folder: "UPath") -> None:
    _delete_file(folder / MARKER)


def delete_folder(folder: "UPath") -> None:
    """Delete a folder's files, so that a crash leaves it either whole or marked unfinished."""
    mark_unfinished(folder)
    _delete_file(folder / MANIFEST)
    in_parallel(_delete_file, [one for one in children(folder) if one.name not in (MARKER, LOCK)])
    mark_finished(folder)


def move_folder(folder: "UPath", target: "UPath") -> None:
    """Copy a folder's files within their store, and then delete it."""
    with requesting(folder):
        in_parallel(
            lambda file: folder.fs.cp_file(file.path, (target / file.name).path), children(folder)
        )
    delete_folder(folder)


@contextlib.contextmanager
def uploaded_folder(target: "UPath") -> Iterator["UPath"]:
    """Yield a new folder for one process to fill. What a killed command left there is cleared."""
    require_writable("OUT", target)
    _require_no_files_to_lose(target)  # before the lease, which would write to a user's folder
    with lease_folder(target, is_output=True) as lease, writing_to(target):
        _require_no_files_to_lose(target)
        _discard(target)
        mark_unfinished(target)
        try:
            yield target
        except BaseException as error:
            if not isinstance(error, OSError):  # or the store is down, and the next try clears it
                lease.require_held()
                _discard(target)
            raise
        lease.require_held()
        mark_finished(target)


def _require_no_files_to_lose(folder: "UPath") -> None:
    """Refuse a folder that holds more than a killed command leaves: a marker and tensor files."""
    with writing_to(folder):
        names = {one.name for one in children(folder)} - {LOCK}
    if MARKER in names:
        names = {name for name in names - {MARKER} if not name.endswith(".safetensors")}
    if names:
        raise UserError(f"{folder} already exists. Choose another, or delete it.")


def _discard(folder: "UPath") -> None:
    abort_uploads(folder)
    delete_folder(folder)


def _delete_file(path: "UPath") -> None:
    with contextlib.suppress(FileNotFoundError), requesting(path):
        path.fs.rm_file(path.path)
