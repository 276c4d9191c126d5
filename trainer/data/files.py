"""Reads text and token files as 1-D arrays of ids."""

import codecs
import mmap
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainer.errors import UserError

# UTF-32's marks start with UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_HEAD_BYTES = 8192
_PACKED = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip", b"%PDF-": "PDF"}


def read_stdlib() -> np.ndarray:
    """The top-level modules of the running Python's library."""
    folder = Path(sysconfig.get_path("stdlib"))
    # Names with an underscore include files that describe the machine that built this Python.
    files = sorted(file for file in folder.glob("*.py") if not file.name.startswith("_"))
    if not files:
        raise UserError(f"data=stdlib found no sources in {folder}. Use data=text data.path=FILE.")
    return _join([_read_text_file("data=stdlib", file) for file in files])


def read_text(key: str, path: Path) -> np.ndarray:
    """A file's bytes, or those of a folder's files in the order of their paths."""
    _require(key, path)
    try:
        files = list(_visible_files(path, set()))
    except OSError as error:
        raise UserError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None
    if len(files) == 1:
        text = _read_text_file(key, files[0])
    else:  # copied one by one: a map holds a file descriptor
        text = _join([_read_text_file(key, file).copy() for file in files])
    if not len(text):
        raise UserError(f"{key}: {path} is empty. Point it at some text.")
    return text


def read_tokens(key: str, path: Path) -> np.ndarray:
    _require(key, path)
    remedy = "data=tokens reads a 1-D integer array saved by numpy.save; for text, use data=text."
    if path.is_file() and path.stat().st_size == 0:
        raise UserError(f"{key}: {path} is empty. {remedy}")
    try:
        tokens = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise UserError(f"{key}: cannot read {path}: {error.strerror}. {remedy}") from None
    except (ValueError, EOFError):
        raise UserError(f"{key}: {path} is not a whole .npy file. {remedy}") from None
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise UserError(f"{key}: {path} holds {tokens.dtype} of shape {tokens.shape}. {remedy}")
    if not len(tokens):
        raise UserError(f"{key}: {path} is empty. {remedy}")
    return tokens


def _visible_files(path: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, as `rglob` does not, but enters no folder twice."""
    if not path.is_dir():
        yield path
    elif path.resolve() not in seen:
        seen.add(path.resolve())
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith("."):
                yield from _visible_files(entry, seen)


def _require(key: str, path: Path) -> None:
    if not path.exists():
        raise UserError(f"{key}: {path.absolute()} does not exist. Check the path.")


def _join(texts: list[np.ndarray]) -> np.ndarray:
    """One file's last line does not run into the next one's first."""
    newline = np.frombuffer(b"\n", np.uint8)
    parts = [newline[:0]]
    for text in filter(len, texts):
        parts += [text] if text[-1] == newline[0] else [text, newline]
    return np.concatenate(parts)


def _read_text_file(key: str, path: Path) -> np.ndarray:
    """With no byte-order mark and with LF line ends, however it was saved. Mapped, if it is so."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            if not head:
                return np.empty(0, np.uint8)
            data: bytes | mmap.mmap = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise UserError(f"{key}: cannot read {path}: {error.strerror}.") from None
    if encoding := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        try:
            data = data[:].decode(encoding).encode()
        except UnicodeError:
            raise UserError(f"{key}: {path} is marked as {encoding}, and is not.") from None
    elif packed := next((name for magic, name in _PACKED.items() if head.startswith(magic)), None):
        raise UserError(f"{key}: {path} is a {packed} file, not text. Unpack it, or move it away.")
    elif b"\0" in head:
        raise UserError(
            f"{key}: {path} has zero bytes, so it is not UTF-8 text. "
            "Save it as UTF-8 or move it away; for token ids, use data=tokens."
        )
    if data.find(b"\r") >= 0:
        data = data[:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return np.frombuffer(data, np.uint8)
