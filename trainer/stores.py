"""Paths in object stores, through fsspec. A URL becomes a `UPath`, which works much like a `Path`.

Each store's package finds its own credentials and does its own retries. A URL may hold no
credentials, because URLs are written to configs, logs and checkpoints.
"""

import contextlib
import errno
import functools
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from meshmoe.launch.watchdog import waiting_for_disk
from meshmoe.trainer.errors import Unreadable, UserError

if TYPE_CHECKING:
    from upath import UPath

    Location: TypeAlias = Path | UPath
else:  # most commands never import upath
    Location = Any

T = TypeVar("T")

MARKER = ".unfinished"  # in a folder whose upload has not ended

_URL = re.compile(r"([A-Za-z][\w+.-]+(?:::[\w+.-]+)*)://(.*)", re.DOTALL)
_CREDENTIALS = re.compile(r"[^/:]*:.*@|.*\?.*=", re.DOTALL)  # a secret key may hold a slash
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
# s3fs backs off for up to 15 s, so 16 attempts outlast an outage of over 2 minutes.
_S3_ATTEMPTS, _S3_ATTEMPTS_OF_A_CHECK = 16, 3
_PARALLEL_REQUESTS = 8
_PAGE_KEYS = "KeyMarker", "UploadIdMarker"
_ERRNOS: dict[type, int] = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
}
_MAX_MESSAGE_LENGTH = 200
# What changes with a file's content, in the metadata of S3, Azure, GCS, the hub and others.
_VERSION_KEYS = "ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "created"


def is_url(path: object) -> bool:
    """Return whether a path, or the text of one, is a URL."""
    return _URL.match(str(path)) is not None


def require_no_credentials(key: str, url: str) -> str:
    """Return `url`, or refuse one with a password or a query, without showing either."""
    match = _URL.match(url)
    # Azure's URLs have an @ too, between the container and the account.
    has_token = match and match[1].lower().startswith("http") and "@" in match[2].split("/")[0]
    if match and (has_token or _CREDENTIALS.match(match[2])):
        raise UserError(
            f"{key}: this {match[1]}:// URL holds a password or a query, which would be written to "
            "logs and checkpoints. Give credentials in the store's environment variables or files."
        )
    return url


def require_local(key: str, path: str) -> str:
    """Return `path`, or refuse a URL, which the file system would read as a folder named `s3:`."""
    if is_url(require_no_credentials(key, path)):
        raise UserError(f"{key}: {path} is a URL, and this takes only a local path.")
    return path


def locate(path: str | Location, key: str = "") -> Location:
    """Return a `UPath` for a URL, and else a `Path`. It makes no request.

    A URL that cannot be opened here is refused in the name of the setting `key`.
    """
    if not isinstance(path, str):
        return path
    return _open_url(path, key, patient=True) if is_url(path) else Path(path)


def _open_url(url: str, key: str, *, patient: bool) -> Location:
    import fsspec
    from upath import UPath

    protocol, _, rest = require_no_credentials(key or "A path", url).partition("://")
    protocol, about = protocol.lower(), f"{key}: {url}" if key else url
    if protocol == "file":
        return Path(rest)
    if not rest.strip("/"):
        raise UserError(f"{about} names no bucket.")
    if protocol in _EXTRAS and "//" in rest.rstrip("/"):
        raise UserError(f"{about} has two slashes in a row, which a store takes literally.")
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        extra = _EXTRAS.get(protocol)
        remedy = f"Install meshmoe with its [{extra}] extra" if extra else str(error).rstrip(".")
        raise UserError(f"{about} needs a package that is not installed. {remedy}.") from None
    except ValueError:
        raise UserError(f"{about}: fsspec knows no store called '{protocol}'.") from None
    # Other processes write there too, so a cached listing would go stale. The hub's file system
    # looks every file up in that cache, and cannot do without it.
    options: dict[str, Any] = {"use_listings_cache": protocol == "hf"}
    if is_s3 := _EXTRAS.get(protocol) == "s3":
        _outlast_s3_outages()
    if is_s3 and not patient:
        given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = given | {"retries": {"total_max_attempts": 2}}
    path = UPath(f"{protocol}://{rest.rstrip('/')}", **options)
    if is_s3 and not patient:
        path.fs.retries = _S3_ATTEMPTS_OF_A_CHECK
    return path


@functools.cache
def _outlast_s3_outages() -> None:
    """Have s3fs retry for longer, and also after a refused connection or a server's error.

    botocore's own retries would not do: they draw on a quota, which parallel requests use up.
    """
    import s3fs
    from botocore import exceptions

    def is_transient(error: Exception) -> bool:
        if isinstance(error, exceptions.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status in (408, 429, 500, 502, 503, 504)
        return isinstance(error, exceptions.ConnectionError)

    s3fs.S3FileSystem.retries = _S3_ATTEMPTS
    s3fs.core.set_custom_error_handler(is_transient)


def absolute(path: str | Location, key: str = "") -> Location:
    """Return a user's path in full, with `~` expanded. Refuse a URL whose store does not answer."""
    if is_url(path):
        require_readable_once(key, str(path))
        return locate(path, key)
    # Path's own method raises on an unknown user.
    return Path(os.path.expanduser(str(path))).absolute()  # noqa: PTH111


def is_folder(path: str) -> bool:
    """Return whether text that may also be a hub name is a URL or an existing folder."""
    return is_url(path) or Path(path).is_dir()


def common_folder(paths: Iterable[Location]) -> str:
    """Return the deepest folder that holds all the paths, or "" if they are in several stores."""
    return "/".join(os.path.commonprefix([str(path).split("/") for path in paths]))  # noqa: RUF071


def children(folder: Location) -> list[Location]:
    """Return what lies directly in a folder, which need not exist."""
    with contextlib.suppress(FileNotFoundError):
        if isinstance(folder, Path):
            return list(folder.iterdir())
        with os_errors(folder):
            keys = folder.fs.ls(folder.path, detail=False)
        inside = (key.rstrip("/") for key in keys if key.rstrip("/") != folder.path)
        return [folder / key.rpartition("/")[2] for key in inside]
    return []


def file_version(info: dict[str, Any]) -> str | None:
    """Return the version of a file's content from fsspec's `info`, if the store gives one."""
    return next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), None)


def abort_uploads(folder: "UPath", selects: Callable[[str], bool] = lambda _: True) -> None:
    """Abort the multipart uploads of the selected names in a folder. S3 would charge for them.

    Other stores discard theirs after a week. s3fs's own method would clear the whole bucket.
    """
    if _EXTRAS.get(folder.protocol) != "s3":
        return
    store, (bucket, _, key) = folder.fs, folder.path.partition("/")
    prefix, uploads = f"{key}/".lstrip("/"), []
    page: dict[str, Any] = {"IsTruncated": True}
    # A policy may allow writes and not these calls. A lifecycle rule must then do it.
    with contextlib.suppress(PermissionError), requesting(folder):
        while page.get("IsTruncated"):
            after = {name: page[f"Next{name}"] for name in _PAGE_KEYS if f"Next{name}" in page}
            page = store.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix, **after)
            uploads += page.get("Uploads", [])
        for upload in uploads:
            if selects(upload["Key"].removeprefix(prefix)):
                with contextlib.suppress(FileNotFoundError):
                    store.abort_mpu(bucket, upload["Key"], upload["UploadId"])


def in_parallel(request: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Map a function that waits for storage over the items, several at a time."""
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        return list(pool.map(request, items))


@contextlib.contextmanager
def requesting(path: Location) -> Iterator[None]:
    """Do what `os_errors` does, and tell the hang watchdog that this rank waits for storage."""
    with waiting_for_disk, os_errors(path):
        yield


@contextlib.contextmanager
def os_errors(path: Location) -> Iterator[None]:
    """Turn the errors of a store's client into an `OSError` with a `strerror` and a `filename`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each store's client has exceptions of its own
        if isinstance(path, Path) or (isinstance(error, OSError) and error.filename):
            raise
        code = _ERRNOS.get(type(error), errno.EIO)
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if code == errno.ENOENT:  # the clients' message is only the path
            text = os.strerror(code)
        text = " ".join(text.split())[:_MAX_MESSAGE_LENGTH].rstrip(".")
        raise OSError(code, text, str(path)) from error


@contextlib.contextmanager
def reading_from(path: Location) -> Iterator[None]:
    """Turn a failure to read into `Unreadable`. That a file is missing is left to the caller."""
    try:
        with requesting(path):
            yield
    except (FileNotFoundError, NotADirectoryError):
        raise
    except OSError as error:
        raise Unreadable(f"{path} cannot be read: {error.strerror}.") from None


def require_readable(key: str, path: str | Location) -> None:
    """Refuse a URL whose store cannot be reached or read. The path itself need not exist."""
    if isinstance(quick := _without_patience(key, path), Path):
        return
    if quick.protocol.startswith("http"):  # a listing would download the file
        return
    prefix = f"{key}: " if key else ""
    try:
        with requesting(quick):
            try:
                quick.fs.ls(quick.path, detail=False)
            except FileNotFoundError:
                if quick.protocol in _EXTRAS and not quick.fs.exists(quick.drive):
                    raise UserError(f"{prefix}the bucket of {path} does not exist.") from None
    except OSError as error:
        raise Unreadable(f"{prefix}{path} cannot be read: {error.strerror}.") from None


require_readable_once = functools.cache(require_readable)


def require_writable(key: str, folder: str | Location) -> None:
    """Refuse a URL under which a file cannot be written and deleted."""
    if isinstance(quick := _without_patience(key, folder), Path):
        return
    require_readable_once(key, str(folder))
    probe = quick / f".probe-{secrets.token_hex(4)}"
    try:
        with requesting(probe):
            if quick.is_file():
                raise UserError(f"{key}: {folder} is a file. Give a folder.")
            probe.fs.pipe_file(probe.path, b"")
            probe.fs.rm_file(probe.path)
    except OSError as error:
        raise UserError(f"{key}: {folder} cannot be written: {error.strerror}.") from None


def _without_patience(key: str, path: str | Location) -> Location:
    """Return the location with few retries, so that a wrong address is refused quickly."""
    return _open_url(str(path), key, patient=False) if is_url(path) else Path(str(path))
