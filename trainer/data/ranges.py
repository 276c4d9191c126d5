"""Requests to a store for a file's metadata, and for a range of one version of its bytes."""

import errno
import functools
import os
from typing import Any, NamedTuple

from meshmoe.trainer.data.background import MAX_REQUESTS
from meshmoe.trainer.stores import file_version, locate, requesting


class Entry(NamedTuple):
    """A file or folder in a store. The size is named as in `os.stat_result`."""

    is_dir: bool
    st_size: int
    version: str | None  # None: the store does not say


class Client:
    """Makes requests about the paths under one URL's store. Its errors are `OSError`s."""

    def __init__(self, url: str) -> None:
        self._url, self._location = url, locate(url)
        self._by_process: dict[int, Any] = {}  # fsspec's event loop does not survive a fork

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_client, (self._url,)

    @property
    def _fs(self) -> Any:
        if (pid := os.getpid()) not in self._by_process:
            self._by_process[pid] = _file_system(self._location)
        return self._by_process[pid]

    def entry(self, url: str) -> Entry | None:
        """Return a path's metadata, or None if it does not exist."""
        try:
            with requesting(locate(url)):
                return _entry(self._fs.info(url))
        except FileNotFoundError:
            return None

    def entries(self, url: str) -> dict[str, Entry]:
        """Return the metadata of all that a folder holds, by name."""
        with requesting(locate(url)):
            folder = self._fs._strip_protocol(url).strip("/")
            listing = {info["name"].strip("/"): info for info in self._fs.ls(url, detail=True)}
        listing.pop(folder, None)  # an empty object that a console made to stand for the folder
        return {path.rpartition("/")[2]: _entry(info) for path, info in listing.items()}

    def read(self, url: str, entry: Entry, begin: int, end: int) -> bytes:
        """Return a range of a file. It fails with `ESTALE` if the file is no longer `entry`."""
        try:
            with requesting(self._location):
                data = self._read_unchanged(url, entry, begin, end)
        except OSError as error:
            raise OSError(error.errno, error.strerror, url) from error
        if data is not None and len(data) > end - begin:
            raise OSError(errno.EIO, "the server ignores requests for a range of bytes", url)
        if data is None or len(data) < end - begin:
            raise OSError(errno.ESTALE, "it was replaced while in use", url)
        return data

    def _read_unchanged(self, url: str, entry: Entry, begin: int, end: int) -> bytes | None:
        fs = self._fs
        if entry.version and "s3" in fs.protocol:
            return _read_if_match(fs, url, entry, begin, end)
        # Without these, a synchronous client looks the size up and reads megabytes ahead.
        options = {} if fs.async_impl else {"cache_type": "none", "size": entry.st_size}
        data, now = fs.cat_file(url, start=begin, end=end, **options), _entry(fs.info(url))
        is_replaced = entry.version and now.version and now.version != entry.version
        return None if is_replaced or now.st_size != entry.st_size else data


@functools.cache
def _shared_client(url: str) -> Client:
    """Return the one client that serves all of a source's requests in the fetcher's process."""
    return Client(url)


def _read_if_match(fs: Any, url: str, entry: Entry, begin: int, end: int) -> bytes | None:
    """Read from S3 on condition of the ETag, which saves a second request to check it."""
    from s3fs.utils import FileExpired

    with fs.open(url, "rb", cache_type="none", size=entry.st_size) as file:
        file.details = {"name": url, "size": entry.st_size, "ETag": f'"{entry.version}"'}
        arguments = "read_kw" if hasattr(file, "read_kw") else "req_kw"  # in an older s3fs
        setattr(file, arguments, getattr(file, arguments) | {"IfMatch": file.details["ETag"]})
        file.seek(begin)
        try:
            return file.read(end - begin)
        except FileExpired:
            return None


def _entry(info: dict[str, Any]) -> Entry:
    return Entry(info["type"] == "directory", info.get("size") or 0, file_version(info))


def _file_system(location: Any) -> Any:
    """Return a location's file system, with a connection for each background thread."""
    import fsspec

    options = dict(location.storage_options)
    if location.protocol in ("s3", "s3a"):  # botocore would keep 10 requests in flight
        given = options.get("config_kwargs") or fsspec.config.conf.get("s3", {}).get(
            "config_kwargs"
        )
        options["config_kwargs"] = {"max_pool_connections": MAX_REQUESTS} | (given or {})
    return fsspec.filesystem(location.protocol, **options)
