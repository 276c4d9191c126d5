"""Finds the input files, and opens each as text, whatever its compression and encoding."""

import contextlib
import glob
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from meshmoe.trainer.data.prepare.image_fields import IMAGE_SUFFIX
from meshmoe.trainer.data.prepare.options import Format
from meshmoe.trainer.data.prepare.remote import RemoteFile, list_url, wildcard_root
from meshmoe.trainer.data.prepare.slices import Slice
from meshmoe.trainer.data.prepared import MANIFEST, OFFSETS, UNFINISHED, is_prepared
from meshmoe.trainer.data.splits import glob_root, training_files
from meshmoe.trainer.data.text_files import text_encoding, visible_files
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.hub import TOKENIZER
from meshmoe.trainer.stores import Location, locate

if TYPE_CHECKING:
    from upath import UPath

_FORMATS: dict[str, Format] = {
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".json": "json",
    ".csv": "csv",
}
_CODECS = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd|.\x2a\x4d\x18": "zstd", rb"BZh\d1AY": "bz2"}
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2)$")
_ARCHIVES = {b"PK\x03\x04": "a zip or Excel file", b"\xfd7zXZ": "an xz file", b"%PDF-": "a PDF"}
# The metadata files of a downloaded dataset.
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|_\w+", re.IGNORECASE)
_HEAD_BYTES = 4096


class Stream(Protocol):
    """Rows that `datasets` reads, in shards that can be read independently."""

    @property
    def num_shards(self) -> int: ...
    def rows(self, portion: Slice) -> Iterator[dict[str, Any]]: ...


@dataclass(frozen=True)
class InputFile:
    """A file to read, or a stream of rows that stands for one."""

    path: Location
    size: int
    version: int | str  # a modification time, an ETag or a commit
    stream: Stream | None = None


class InputFiles(NamedTuple):
    """The files that the inputs name: those to read, and those that are skipped."""

    files: list[InputFile]
    not_data: list[Location]  # such as a README beside files of rows
    held_out: list[Location]  # named as an evaluation split, and not listed explicitly


def find_files(patterns: Sequence[str], out: "Location | None") -> InputFiles:
    """Expand files, folders and globs, in the order given and by path within each."""
    files: dict[Location, InputFile] = {}
    not_data, held_out = [], []
    for pattern in patterns:
        path = locate(pattern, "INPUT")
        stamps: dict[Any, tuple[int, str]] = {}
        matched: list[Any]
        if isinstance(path, Path):
            matched, root = _match_local(path.expanduser(), out)
        else:
            stamps, root = _match_url(path)
            matched = list(stamps)
        data = [file for file in matched if not _NOT_DATA.fullmatch(file.name)]
        has_rows = any(named_format(file) not in (None, "text") for file in data)
        if has_rows:
            not_data += [file for file in matched if _NOT_DATA.fullmatch(file.name)]
            # The rows name the images.
            matched = [file for file in data if not IMAGE_SUFFIX.search(file.name)]
        if root is not None:
            matched, splits = training_files("INPUT", matched, root)
            held_out += splits
        for file in matched:
            stamp = stamps.get(file) or _local_stamp(file)
            files.setdefault(_resolved(file), InputFile(file, *stamp))
    if not files:
        raise UserError(f"{patterns[0]} holds no files to read.")
    held_out = [file for file in held_out if _resolved(file) not in files]
    return InputFiles(list(files.values()), [*not_data], [*held_out])


def _resolved(path: Location) -> Location:
    return path.resolve() if isinstance(path, Path) else path


def _local_stamp(path: Path) -> tuple[int, int]:
    with reading(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns


def _match_local(path: Path, out: "Location | None") -> tuple[list[Path], Any]:
    """Return the files that a path names, and the folder below which it selects them, if any."""
    found = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not found:
        raise UserError(f"{path.absolute()} does not exist, and matches no file.")
    local_out = out if isinstance(out, Path) else None
    matched = [file for match in found for file in _files_of(match, local_out)]
    if path.is_file():
        return matched, None
    return matched, path if path.is_dir() else glob_root(path)


def _match_url(url: "UPath") -> tuple[dict["UPath", tuple[int, str]], Any]:
    """Do the same for a URL, with each file's size and version."""
    stamps = {}
    with reading(url), contextlib.suppress(FileNotFoundError):
        stamps = list_url(url)
    if not stamps:
        raise UserError(f"{url} does not exist, and matches no file.")
    first, root = next(iter(stamps)), wildcard_root(url)
    if first.path == url.path:
        return stamps, None
    corpora = {
        file.parent
        for file in stamps
        if file.name == UNFINISHED
        or file.suffix == OFFSETS
        or (file.name == MANIFEST and file.with_name(TOKENIZER) in stamps)
    }
    stamps = {file: stamp for file, stamp in stamps.items() if file.parent not in corpora}
    names_split = root != url and glob_root(Path(url.path)) is None
    return stamps, None if names_split else first.with_segments(root.path)


def _files_of(path: Path, out: Path | None) -> list[Path]:
    """Return the files under `path`, except those of any prepared corpus and of `out`."""
    if path.is_dir() and is_prepared(path):
        return []
    with reading(path):
        files = list(visible_files(path, set()))
        for file in files:
            if file.exists() and not file.is_file():
                raise UserError(f"{file} is a pipe or a device. Save it as a file first.")
        corpora = {
            folder
            for folder in {file.parent for file in files}
            if is_prepared(folder) or (out is not None and folder.resolve() == out.resolve())
        }
    return [file for file in files if file.parent not in corpora]


@contextlib.contextmanager
def reading(path: Location) -> Iterator[None]:
    """Turn the errors of reading `path` into `UserError`s."""
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{path} is not valid text: {error}. Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply.") from None
    except OSError as error:
        cause = error.strerror or f"{str(error).rstrip('.')}. It may be damaged or cut short"
        raise UserError(f"Cannot read {error.filename or path}: {cause}.") from None


def is_named_compressed(path: Location) -> bool:
    """Return whether a file's suffix names a compression."""
    return bool(_COMPRESSION_SUFFIX.search(path.name.lower()))


def named_format(path: Location) -> Format | None:
    """Return the format that a file's suffix names, ignoring a compression suffix."""
    name = _COMPRESSION_SUFFIX.sub("", path.name.lower())
    return _FORMATS.get(Path(name).suffix)


def open_binary(path: Location, portion: Slice) -> IO[bytes]:
    """Open a local or a remote file, of which mostly `portion` will be read."""
    if isinstance(path, Path):
        return path.open("rb")
    return cast(IO[bytes], RemoteFile(path, portion))


def detect_format(path: Location, raw: IO[bytes]) -> Format:
    """Return a file's format, by its name or else by its first bytes."""
    raw.seek(0)
    named = named_format(path)
    if named == "parquet" or raw.read(4) == b"PAR1":
        return "parquet"
    if named is not None:
        return named
    return "json" if re.match(r'\s*(\[\s*)?\{\s*"', open_text(path, raw).read(256)) else "text"


class _Borrowed(io.RawIOBase):
    """A view of a file that leaves it open when closed, so that it can be read again."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._raw.readinto(buffer)


def detect_codec(raw: IO[bytes]) -> str | None:
    """Return the compression that a file's first bytes show, if any, and rewind the file."""
    raw.seek(0)
    head = raw.read(8)
    raw.seek(0)
    return next((name for magic, name in _CODECS.items() if re.match(magic, head, re.S)), None)


def open_text(path: Location, raw: IO[bytes]) -> io.TextIOWrapper:
    """Open `raw` from its start as text, decompressed and with LF line endings.

    Bytes that are not valid UTF-8 become lone surrogates, so that only their row fails.
    """
    stream: Any = _Borrowed(raw)
    if codec := detect_codec(raw):
        import pyarrow

        stream = _Borrowed(pyarrow.CompressedInputStream(pyarrow.PythonFile(stream, "r"), codec))
    buffered = io.BufferedReader(stream, 1 << 16)
    head = buffered.peek(_HEAD_BYTES)[:_HEAD_BYTES]
    for magic, kind in _ARCHIVES.items():
        if head.startswith(magic):
            raise UserError(f"{path} is {kind}. Unpack or convert it, or move it away.")
    encoding = text_encoding(head)
    if encoding is None:
        raise UserError(
            f"{path} has zero bytes: it is binary, or UTF-16 with no byte-order mark. Save it as "
            "UTF-8, or move it away."
        )
    return io.TextIOWrapper(buffered, encoding, "surrogateescape")
