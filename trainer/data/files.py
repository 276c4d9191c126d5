"""Finds text files, and streams them as UTF-8."""

import codecs
import contextlib
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from meshmoe.trainer.data.prepared import is_prepared
from meshmoe.trainer.errors import UserError

# UTF-32's marks start with UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_HEAD_BYTES, _CHUNK, _MOST_ZEROS = 8192, 1 << 18, 512
_OF_ROWS = ".jsonl", ".ndjson", ".parquet"
_PACKED = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip", b"%PDF-": "PDF"}


def stdlib_files() -> list[Path]:
    """The top-level modules of the running Python's library."""
    folder = Path(sysconfig.get_path("stdlib"))
    # Names with an underscore include files that describe the machine that built this Python.
    files = sorted(file for file in folder.glob("*.py") if not file.name.startswith("_"))
    if not files:
        raise UserError(f"data=stdlib found no sources in {folder}. Use data=text data.path=FILE.")
    return files


def text_files(key: str, path: Path) -> list[Path]:
    """A file, or a folder's files in the order of their paths."""
    if not path.exists():
        raise UserError(f"{key}: {path.absolute()} does not exist. Check the path.")
    if path.is_dir() and is_prepared(path):
        raise UserError(f"{key}: {path} is a prepared corpus. Use data=tokens.")
    with _reading(key):
        files = list(visible_files(path, set()))
    if rows := next((file for file in files if file.suffix.lower() in _OF_ROWS), None):
        raise UserError(f"{key}: {rows} holds rows, not running text. Run `meshmoe prepare` on it.")
    return files


def visible_files(path: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, as `rglob` does not, but enters no folder twice."""
    if not path.is_dir():
        yield path
    elif path.resolve() not in seen:
        seen.add(path.resolve())
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith("."):
                yield from visible_files(entry, seen)


def marked_encoding(head: bytes) -> str | None:
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)


@contextlib.contextmanager
def _reading(key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None


def _encoding_of(key: str, path: Path) -> str | None:
    """Return the encoding that a byte-order mark gives, and refuse a file that is no text."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if encoding := marked_encoding(head):
        return encoding
    if packed := next((name for magic, name in _PACKED.items() if head.startswith(magic)), None):
        raise UserError(f"{key}: {path} is a {packed} file, not text. Unpack it, or move it away.")
    if b"\0" in head:
        raise UserError(
            f"{key}: {path} has zero bytes, so it is not UTF-8 text. "
            "Save it as UTF-8 or move it away; for token ids, use data=tokens."
        )
    return None


def read_text(key: str, path: Path, *, ended: bool = False) -> Iterator[bytes]:
    """Stream a file as UTF-8, with no byte-order mark and with LF line ends.

    With `ended`, its last line gets a newline, so as not to run into the next file's first.
    """
    with _reading(key):
        encoding, last = _encoding_of(key, path), "\n"
        errors = "strict" if encoding else "surrogateescape"
        try:
            with path.open(encoding=encoding or "utf-8", errors=errors) as file:
                while chunk := file.read(_CHUNK):
                    if "\0" * _MOST_ZEROS in chunk:
                        raise UserError(f"{key}: {path} is damaged: it has a run of zero bytes.")
                    last = chunk[-1]
                    yield chunk.encode(errors=errors)
        except UnicodeError:
            raise UserError(f"{key}: {path} is marked as {encoding}, and is not.") from None
    if ended and last != "\n":
        yield b"\n"
