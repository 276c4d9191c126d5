"""Finds text files, and reads them as UTF-8 in chunks, whatever system saved them."""

import contextlib
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from meshmoe.trainer.data.prepared import is_prepared
from meshmoe.trainer.data.remote import DataPath, require_exists
from meshmoe.trainer.data.splits import P
from meshmoe.trainer.errors import UserError

_HEAD_BYTES = 8192  # inspected to tell text from binary data
_CHUNK_CHARACTERS = 1 << 18
_ZEROED_RUN = "\0" * 512  # what a crash or a failed copy leaves in a file
_ROW_SUFFIXES = ".jsonl", ".ndjson", ".parquet"
_BINARY_FORMATS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
    b"%PDF-": "PDF",
}


def stdlib_files() -> list[Path]:
    """Return the top-level modules of the running Python's standard library."""
    folder = Path(sysconfig.get_path("stdlib"))
    # Names with an underscore include files that describe the machine that built this Python.
    files = sorted(file for file in folder.glob("*.py") if not file.name.startswith("_"))
    if not files:
        raise UserError(f"data=stdlib found no sources in {folder}. Use data=text data.path=FILE.")
    return files


def text_files(key: str, path: DataPath) -> list[DataPath]:
    """Return the file at `path`, or a folder's files in the order of their paths."""
    require_exists(key, path)
    if path.is_dir() and is_prepared(path):
        raise UserError(f"{key}: {path} is a prepared corpus. Use data=tokens.")
    with reading(key):
        files = list(visible_files(path, set()))
    for file in files:
        if file.suffix.lower() in _ROW_SUFFIXES:
            raise UserError(
                f"{key}: {file} holds rows, not running text. Run `meshmoe prepare` on it."
            )
    return files


def visible_files(path: P, visited: set[P]) -> Iterator[P]:
    """Yield the files under `path` that are not hidden, in order.

    Unlike `rglob`, this follows symlinks. It enters no folder twice, so a cycle of links ends.
    """
    if not path.is_dir():
        yield path
    elif path.resolve() not in visited:
        visited.add(path.resolve())
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith("."):
                yield from visible_files(entry, visited)


def text_encoding(head: bytes) -> str | None:
    """Return the encoding of a file that starts with `head`, or None if it is binary.

    A byte-order mark decides, and the default is UTF-8. Zero bytes with no mark count as binary:
    they could be UTF-16, but just as well 16-bit token ids.
    """
    encoding = json.detect_encoding(head)
    is_binary = b"\0" in head and encoding not in ("utf-8-sig", "utf-16", "utf-32")
    return None if is_binary else encoding


def read_text(key: str, path: DataPath, *, final_newline: bool = False) -> Iterator[bytes]:
    """Yield a file in chunks of UTF-8, with no byte-order mark and with LF line endings.

    `final_newline` adds one if it is missing, so that the last line does not run into the next
    file. Invalid bytes in a file with no mark pass through, as the byte tokenizer takes any byte.
    """
    last_character = "\n"
    with reading(key):
        encoding = _require_text(key, path)
        errors = "surrogateescape" if encoding == "utf-8" else "strict"
        try:
            with path.open(encoding=encoding, errors=errors) as file:
                while chunk := file.read(_CHUNK_CHARACTERS):
                    if _ZEROED_RUN in chunk:
                        raise UserError(f"{key}: {path} is damaged: it has a run of zero bytes.")
                    last_character = chunk[-1]
                    yield chunk.encode(errors=errors)
        except UnicodeError:
            raise UserError(f"{key}: {path} is marked as {encoding}, and is not.") from None
    if final_newline and last_character != "\n":
        yield b"\n"


def _require_text(key: str, path: DataPath) -> str:
    """Return a text file's encoding, and refuse any other file."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    for magic, name in _BINARY_FORMATS.items():
        if head.startswith(magic):
            raise UserError(
                f"{key}: {path} is a {name} file, not text. Unpack it, or move it away."
            )
    encoding = text_encoding(head)
    if encoding is None:
        raise UserError(
            f"{key}: {path} has zero bytes, so it is not UTF-8 text. "
            "Save it as UTF-8 or move it away; for token ids, use data=tokens."
        )
    return encoding


@contextlib.contextmanager
def reading(key: str) -> Iterator[None]:
    """Turn a failure to read a file into an error in the name of the setting `key`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None
