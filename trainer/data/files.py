"""Reads text files as arrays of bytes."""

import codecs
import mmap
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from trainer.data.prepared import is_prepared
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
_OF_ROWS = ".jsonl", ".ndjson", ".parquet"
_PACKED = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip", b"%PDF-": "PDF"}


def read_stdlib() -> list[np.ndarray]:
    """The top-level modules of the running Python's library."""
    folder = Path(sysconfig.get_path("stdlib"))
    # Names with an underscore include files that describe the machine that built this Python.
    files = sorted(file for file in folder.glob("*.py") if not file.name.startswith("_"))
    if not files:
        raise UserError(f"data=stdlib found no sources in {folder}. Use data=text data.path=FILE.")
    return _ended(_read_text_file("data=stdlib", file) for file in files)


def read_text(key: str, path: Path) -> list[np.ndarray]:
    """A file's bytes, or those of a folder's files in the order of their paths."""
    if not path.exists():
        raise UserError(f"{key}: {path.absolute()} does not exist. Check the path.")
    if path.is_dir() and is_prepared(path):
        raise UserError(f"{key}: {path} is a prepared corpus. Use data=tokens.")
    try:
        files = list(visible_files(path, set()))
    except OSError as error:
        raise UserError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None
    if rows := next((file for file in files if file.suffix.lower() in _OF_ROWS), None):
        raise UserError(f"{key}: {rows} holds rows, not running text. Run `meshmoe prepare` on it.")
    each = (_read_text_file(key, file) for file in files)
    texts = list(each) if len(files) == 1 else _ended(each)
    if not any(map(len, texts)):
        raise UserError(f"{key}: {path} is empty. Point it at some text.")
    return texts


def visible_files(path: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, as `rglob` does not, but enters no folder twice."""
    if not path.is_dir():
        yield path
    elif path.resolve() not in seen:
        seen.add(path.resolve())
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith("."):
                yield from visible_files(entry, seen)


def _ended(texts: Iterable[np.ndarray]) -> list[np.ndarray]:
    """One file's last line does not run into the next one's first.

    They are copied one by one, as a map holds a file descriptor.
    """
    newline = np.frombuffer(b"\n", np.uint8)
    return [np.append(text, newline[: int(text[-1] != newline[0])]) for text in filter(len, texts)]


def marked_encoding(head: bytes) -> str | None:
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)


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
    if encoding := marked_encoding(head):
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
