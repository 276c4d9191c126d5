"""What `meshmoe prepare` writes. docs/data-format.md describes it for other tools.

Every later release must open what this one writes: add fields only with a default.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Ge
from pydantic import StringConstraints, TypeAdapter, ValidationError

from trainer.data.tokenizer import BYTES
from trainer.data.tokens import Maker, OnDisk, Part, Tokens
from trainer.errors import UserError

FORMAT = 1
MANIFEST = "corpus.json"  # written last
UNFINISHED = "unfinished.json"  # there until then
IDS, OFFSETS, LABELS = ".tokens", ".offsets", ".labels"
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


def file_sizes(shard: Shard, kind: Kind, dtype: str) -> dict[str, int]:
    sizes = {IDS: shard.tokens * int(ID_TYPES[dtype][-1]), OFFSETS: 8 * (shard.documents + 1)}
    sizes |= {LABELS: shard.tokens} if kind == "chat" else {}
    return {shard.name + suffix: size for suffix, size in sizes.items()}


def find_fault(folder: Path, shard: Shard, kind: Kind, dtype: str) -> str | None:
    for name, written in file_sizes(shard, kind, dtype).items():
        try:
            if (size := (folder / name).stat().st_size) != written:
                return f"{name} has {size:,} bytes, and {written:,} were written"
        except OSError as error:
            return f"{name} cannot be read: {error.strerror}"
    return None


def open_prepared(key: str, folder: Path) -> Tokens:
    manifest, parts, home = read_manifest(key, folder), [], folder.absolute()
    for shard in manifest.shards:
        if fault := find_fault(folder, shard, manifest.kind, manifest.dtype):
            raise UserError(f"{key}: {folder} is damaged: {fault}. Restore it, or prepare again.")
        ids, starts, labels = (home / (shard.name + end) for end in (IDS, OFFSETS, LABELS))
        parts.append(
            Part(
                OnDisk(ids, ID_TYPES[manifest.dtype], shard.tokens),
                OnDisk(starts, OFFSET_TYPE, shard.documents),
                OnDisk(labels, "?", shard.tokens) if manifest.kind == "chat" else None,
            )
        )
    record = manifest.tokenizer
    kept_in = BYTES if record.name == BYTES and manifest.kind == "text" else str(folder)
    maker = Maker(record.name, record.fingerprint, record.vocab_size, kept_in)
    return Tokens(f"{key}: {folder}", parts, maker)
