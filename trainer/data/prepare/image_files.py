"""Reads and checks the images that rows name.

A worker decodes each image in full, so that a broken one is found now and not in mid-run. It passes
a file on by its path, and the writer copies it, so batches in flight hold no photos in memory.
An image beside a remote file of rows is downloaded once, by the worker.
"""

import base64
import io
import os
import posixpath
import re
import unicodedata
import urllib.parse
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from meshmoe.trainer.data.pixels import (
    MAX_FILE_BYTES,
    BadImage,
    Grid,
    ImageSettings,
    grid_for,
    open_image,
    read_image_file,
)
from meshmoe.trainer.data.prepare.image_rows import ImageSource
from meshmoe.trainer.data.prepare.inputs import reading
from meshmoe.trainer.data.prepare.options import BadRow
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import Location, requesting

if TYPE_CHECKING:
    from upath import UPath

_UNCOMPRESSED = re.compile(rb"BM|P[1-6]|II[*+]|MM\0[*+]")  # BMP, PPM and often TIFF
_URL = re.compile(r"[A-Za-z][\w+.-]+://")
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@|\?.*", re.DOTALL)  # a password, or a signed query
# How JPEG, PNG, GIF and WebP files start in base64.
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s]{32,}")
_UNICODE_FORMS: tuple[Literal["NFC", "NFD"], ...] = "NFC", "NFD"
_MAX_SHOWN_CHARACTERS = 200


@dataclass(frozen=True, eq=False)
class CheckedImage:
    """An image that decodes, and is ready to be stored."""

    content: Path | bytes
    crc32: int
    grid: Grid

    def read(self) -> bytes:
        """Return the bytes that were checked."""
        if isinstance(self.content, bytes):
            return self.content
        try:
            data = read_image_file(self.content)
        except BadImage as error:
            raise UserError(f"{self.content} {error}. Run this again to resume.") from None
        if zlib.crc32(data) != self.crc32:
            raise UserError(f"{self.content} changed while it was read. Run this again to resume.")
        return data


class ImageChecker:
    """Checks the images of one batch. One that several rows name is decoded and stored once."""

    def __init__(self, folder: Location, read_settings: Callable[[], ImageSettings]) -> None:
        """Paths are relative to `folder`. The settings are read only once there is an image."""
        self._folder, self._read_settings = folder, read_settings
        self._checked: dict[str | bytes, CheckedImage] = {}

    @property
    def settings(self) -> ImageSettings:
        return self._read_settings()

    def __call__(self, source: ImageSource, number: int) -> CheckedImage:
        """Check a conversation's image, which errors call by its path, or else by `number`."""
        value, name = source.value, f"number {number}"
        assert value is not None
        settings = self.settings  # a tokenizer that takes no images is refused first
        if value not in self._checked:
            try:
                content = self._locate(value)
                if not isinstance(content, bytes):
                    name = _shown(str(content))
                if not isinstance(content, bytes | Path):
                    content = _download(content)
                self._checked[value] = _check(content, settings)
            except BadImage as error:
                raise BadRow(f"has an image, {name}, that {error}") from None
        return self._checked[value]

    def _locate(self, value: str | bytes) -> "Location | bytes":
        if isinstance(value, bytes):
            return value
        if value.startswith("data:") or _BARE_BASE64.fullmatch(value):
            try:
                return base64.b64decode(value.rpartition(",")[2] + "==")  # padding is optional
            except ValueError:
                raise BadImage("is not valid base64") from None
        is_local = isinstance(self._folder, Path)
        if is_local and value.startswith("file://"):
            value = urllib.parse.unquote(value.removeprefix("file://"))
        elif not is_local and value.startswith(f"{self._folder}/"):
            value = value.removeprefix(f"{self._folder}/")
        elif _URL.match(value.lstrip()):
            raise BadRow(
                f"has an image at a URL, {_shown(_CREDENTIALS.sub('', value))}, and prepare "
                "fetches nothing. Download it, and give its path"
            )
        # A path as it is typed, or as Windows, macOS or a spreadsheet has changed it.
        plain = value.strip().replace("\\", "/")
        if not isinstance(self._folder, Path):
            return _in_same_store(self._folder, plain)
        texts = value, *(unicodedata.normalize(form, plain) for form in _UNICODE_FORMS)
        paths = [self._folder / os.fsdecode(text.encode()) for text in texts]
        return next(filter(_exists, paths), paths[0])


def _in_same_store(folder: "UPath", relative: str) -> "UPath":
    """Return the image that a remote file names. It cannot name a local file or another bucket."""
    path = posixpath.normpath(posixpath.join(folder.path.removeprefix(folder.anchor), relative))
    if relative.startswith("/") or path.partition("/")[0] == "..":
        raise BadImage(f"is {_shown(relative)}, outside {folder.anchor}. Give a relative path")
    for part in posixpath.normpath(relative).split("/"):
        folder = folder.parent if part == ".." else folder / part
    return folder


def _download(path: "UPath") -> bytes:
    """Return a remote image's bytes. An outage is no bad row, which `--skip-bad` would drop."""
    with reading(path):
        try:
            with requesting(path):
                info = path.fs.info(path.path)
                if info["type"] != "file":
                    raise FileNotFoundError
                if (info["size"] or 0) <= MAX_FILE_BYTES:
                    return path.fs.cat_file(path.path)
        except FileNotFoundError:
            raise BadImage("does not exist") from None
    raise BadImage(f"has {info['size']:,} bytes, and the limit is {MAX_FILE_BYTES:,}")


def _check(content: Path | bytes, settings: ImageSettings) -> CheckedImage:
    """Decode an image, and compress it without loss if its format does not."""
    data = content if isinstance(content, bytes) else read_image_file(content)
    image = open_image(data)
    if _UNCOMPRESSED.match(data):
        image.info.clear()  # its EXIF orientation and its transparency have been applied
        image.save(png := io.BytesIO(), "PNG")
        if png.tell() < len(data):
            content = data = png.getvalue()
    return CheckedImage(content, zlib.crc32(data), grid_for(*image.size, settings))


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (`Path.exists` raises for a name that is too long)


def _shown(text: str) -> str:
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else f"{text[:_MAX_SHOWN_CHARACTERS]}..."
