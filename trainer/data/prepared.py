"""What `meshmoe prepare` writes. docs/data-format.md describes it for other tools.

Every later release must open what this one writes: add fields only with a default.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Ge
from pydantic import StringConstraints, TypeAdapter, ValidationError

from meshmoe.trainer.data.arrays import CHECKSUM_TYPE, OnDisk, count_blocks
from meshmoe.trainer.data.tokenizer import BYTES
from meshmoe.trainer.data.tokens import Maker, Part, Tokens
from meshmoe.trainer.errors import UserError

FORMAT = 2
MANIFEST = "corpus.json"  # written last
UNFINISHED = "unfinished.json"  # there until then
IDS, OFFSETS, LABELS, CHECKSUMS = ".tokens", ".offsets", ".labels", ".checksums"
OFFSET_TYPE = "<i8"
ID_TYPES = {"uint16": "<u2", "uint32": "<u4"}

Kind = Literal["text", "chat"]
Whole = Annotated[int, Ge(0)]


@dataclass(frozen=True)
class Shard:
    name: Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$")]  # never outside the folder
    documents: Whole
    tokens: Whole


@dataclass(frozen=True)
class TokenizerRecord:
    name: str
    fingerprint: str
    vocab_size: Whole
    end_token: Whole | None  # None: conversations end as their template has it


@dataclass(frozen=True)
class Manifest:
    format: int
    kind: Kind
    dtype: Literal["uint16", "uint32"]
    tokenizer: TokenizerRecord
    shards: list[Shard]
    counts: dict[str, int]
    recipe: str  # a digest of the inputs and the settings
    # From format 2 on.
    crc32: Whole | None = None  # of all shards' ids, in order
    stop_tokens: list[Whole] | None = None  # the ids that end the learnt turns of conversations


def is_prepared(folder: Path) -> bool:
    """Whole or not."""
    return any((folder / name).is_file() for name in (UNFINISHED, f"00000{OFFSETS}")) or (
        (folder / MANIFEST).is_file() and any(folder.glob(f"*{IDS}"))
    )


def read_manifest(key: str, folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        content = json.loads(path.read_bytes())
        if isinstance(version := content["format"], int) and version > FORMAT:
            raise UserError(
                f"{key}: {path} says data format {version}, and this meshmoe reads up to format "
                f"{FORMAT}. Upgrade meshmoe."
            )
        return TypeAdapter(Manifest).validate_python(content)
    except FileNotFoundError:
        raise UserError(
            f"{key}: {folder} is unfinished: it has no {MANIFEST}. Run its `meshmoe prepare` "
            "command again, which goes on from the last whole shard."
        ) from None
    except OSError as error:
        raise UserError(f"{key}: cannot read {path}: {error.strerror}.") from None
    except (ValueError, ValidationError, KeyError, TypeError, RecursionError):
        raise UserError(f"{key}: {path} is damaged. Restore it, or prepare again.") from None


def file_sizes(shard: Shard, kind: Kind, dtype: str, version: int) -> dict[str, int]:
    """Return each file's size by suffix, in the order that the checksum file covers them."""
    sizes = {IDS: shard.tokens * int(ID_TYPES[dtype][-1]), OFFSETS: 8 * (shard.documents + 1)}
    if kind == "chat":
        sizes[LABELS] = shard.tokens
    if version > 1:
        sizes[CHECKSUMS] = 4 * sum(map(count_blocks, sizes.values()))
    return sizes


def find_fault(folder: Path, shard: Shard, sizes: dict[str, int]) -> str | None:
    for suffix, written in sizes.items():
        name = shard.name + suffix
        try:
            if (size := (folder / name).stat().st_size) != written:
                return f"{name} has {size:,} bytes, and {written:,} were written"
        except OSError as error:
            return f"{name} cannot be read: {error.strerror}"
    return None


def _open_shard(folder: Path, shard: Shard, dtype: str, sizes: dict[str, int]) -> Part:
    shapes = {IDS: (ID_TYPES[dtype], shard.tokens), OFFSETS: (OFFSET_TYPE, shard.documents)}
    if LABELS in sizes:
        shapes[LABELS] = "?", shard.tokens
    arrays, offset, remedy = [], 0, "Restore the corpus, or prepare it again"
    for suffix, shape in shapes.items():
        path, blocks = folder / (shard.name + suffix), count_blocks(sizes[suffix])
        if CHECKSUMS in sizes:
            checksums = OnDisk(path.with_suffix(CHECKSUMS), CHECKSUM_TYPE, blocks, offset)
            arrays.append(OnDisk(path, *shape, checksums=checksums, remedy=remedy))
            offset += 4 * blocks
        else:
            arrays.append(OnDisk.unchanging(path, *shape))
    return Part(*arrays)


def open_prepared(key: str, folder: Path) -> Tokens:
    manifest, parts, home = read_manifest(key, folder), [], folder.absolute()
    for shard in manifest.shards:
        sizes = file_sizes(shard, manifest.kind, manifest.dtype, manifest.format)
        if fault := find_fault(folder, shard, sizes):
            raise UserError(f"{key}: {folder} is damaged: {fault}. Restore it, or prepare again.")
        parts.append(_open_shard(home, shard, manifest.dtype, sizes))
    record = manifest.tokenizer
    stops = manifest.stop_tokens if record.end_token is None else [record.end_token]
    maker = Maker(
        record.name,
        record.fingerprint,
        record.vocab_size,
        kept_in=BYTES if record.name == BYTES and manifest.kind == "text" else str(folder),
        stop_tokens=None if stops is None else tuple(stops),
        checksum=None if manifest.crc32 is None else f"{manifest.dtype}:{manifest.crc32}",
    )
    return Tokens(f"{key}: {folder}", parts, maker)
