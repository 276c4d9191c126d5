"""Finds the input files, and opens each as text whatever its compression and encoding."""

import contextlib
import glob
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from meshmoe.trainer.data.files import marked_encoding, visible_files
from meshmoe.trainer.data.prepare.options import Format
from meshmoe.trainer.data.prepared import is_prepared
from meshmoe.trainer.data.splits import glob_root, training_files
from meshmoe.trainer.errors import UserError

_FORMATS: dict[str, Format] = {
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".json": "json",
    ".csv": "csv",
}
_CODECS = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd|.\x2a\x4d\x18": "zstd", rb"BZh\d1AY": "bz2"}
_ARCHIVES = {b"PK\x03\x04": "a zip or Excel file", b"\xfd7zXZ": "an xz file", b"%PDF-": "a PDF"}
# What lies beside the rows in a downloaded data set.
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|_\w+", re.IGNORECASE)
_HEAD_BYTES = 4096


class Found(NamedTuple):
    files: list[Path]
    not_data: list[Path]
    held_out: list[Path]  # named for evaluation, and found by a folder or a glob alone


def find_files(patterns: Sequence[str], out: Path | None) -> Found:
    """In the order given, and by path within each."""
    files: dict[Path, Path] = {}
    passed_over, held_out = [], []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        found = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not found:
            raise UserError(f"{path.absolute()} does not exist, and matches no file.")
        inside = [file for one in found for file in _files_of(one, out)]
        data = [file for file in inside if not _NOT_DATA.fullmatch(file.name)]
        has_rows = any(named_format(file) not in (None, "text") for file in data)
        if has_rows:
            passed_over += [file for file in inside if _NOT_DATA.fullmatch(file.name)]
            inside = data
        if not path.is_file() and (root := path if path.is_dir() else glob_root(path)):
            inside, apart = training_files("INPUT", inside, root)
            held_out += apart
        for file in inside:
            files.setdefault(file.resolve(), file)
    if not files:
        raise UserError(f"{patterns[0]} holds no files to read.")
    held_out = [file for file in held_out if file.resolve() not in files]
    return Found(list(files.values()), passed_over, held_out)


def _files_of(path: Path, out: Path | None) -> list[Path]:
    """Without any prepared corpus, this command's own above all."""
    if path.is_dir() and is_prepared(path):
        return []
    with reading(path):
        files = list(visible_files(path, set()))
        if odd := next((file for file in files if file.exists() and not file.is_file()), None):
            raise UserError(f"{odd} is a pipe or a device. Save it as a file first.")
        made = {
            folder
            for folder in {file.parent for file in files}
            if is_prepared(folder) or (out is not None and folder.resolve() == out.resolve())
        }
    return [file for file in files if file.parent not in made]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{path} is not valid text: {error}. Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply.") from None
    except OSError as error:
        cause = error.strerror or f"{str(error).rstrip('.')}. It may be damaged or cut short"
        raise UserError(f"Cannot read {error.filename or path}: {cause}.") from None


def named_format(path: Path) -> Format | None:
    name = re.sub(r"\.(gz|gzip|zst|zstd|bz2)$", "", path.name.lower())
    return _FORMATS.get(Path(name).suffix)


def settle_format(path: Path, raw: IO[bytes]) -> Format:
    """By its name, or else by how it starts."""
    raw.seek(0)
    if (named := named_format(path)) == "parquet" or raw.read(4) == b"PAR1":
        return "parquet"
    if named is not None:
        return named
    return "json" if re.match(r'\s*(\[\s*)?\{\s*"', as_text(path, raw).read(256)) else "text"


class _Borrowed(io.RawIOBase):
    """Closing it leaves the file open, so that it can be read again from its start."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._raw.readinto(buffer)


def as_text(path: Path, raw: IO[bytes]) -> IO[str]:
    """From its start, with LF line ends. Bytes that are not UTF-8 come as lone surrogates."""
    raw.seek(0)
    head = raw.read(8)
    raw.seek(0)
    stream: Any = _Borrowed(raw)
    if codec := next((c for magic, c in _CODECS.items() if re.match(magic, head, re.S)), None):
        import pyarrow

        stream = _Borrowed(pyarrow.CompressedInputStream(pyarrow.PythonFile(stream, "r"), codec))
    buffered = io.BufferedReader(stream, 1 << 16)
    head = buffered.peek(_HEAD_BYTES)[:_HEAD_BYTES]
    if kind := next((kind for magic, kind in _ARCHIVES.items() if head.startswith(magic)), None):
        raise UserError(f"{path} is {kind}. Unpack or convert it, or move it away.")
    if (encoding := marked_encoding(head)) is None and b"\0" in head:
        raise UserError(
            f"{path} has zero bytes: it is binary, or UTF-16 with no byte-order mark. Save it as "
            "UTF-8, or move it away."
        )
    return io.TextIOWrapper(buffered, encoding or "utf-8", "surrogateescape")
