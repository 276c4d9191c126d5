"""The on-disk format that `meshmoe prepare` writes, and how a run opens it.

A corpus is a folder of shards with a JSON manifest, which docs/data-format.md specifies for other
tools. Every later release must open what this one writes, so a new field needs a default.
"""

import itertools
import json
from dataclasses import asdict, dataclass
from typing import Annotated, Literal

import numpy as np
from annotated_types import Ge
from pydantic import StringConstraints, TypeAdapter, ValidationError

from meshmoe.trainer.data.arrays import CHECKSUM_TYPE, DiskArray, count_blocks
from meshmoe.trainer.data.images import IMAGE_RECORD, ImageShard, ImageStore
from meshmoe.trainer.data.pixels import ImageSettings
from meshmoe.trainer.data.remote import DataPath, RemotePath
from meshmoe.trainer.data.tokenizer import BYTES, note_remote_corpus
from meshmoe.trainer.data.tokens import Part, PreparedInfo, Tokens
from meshmoe.trainer.errors import UserError

# Format 3 adds the kind "preference", and 4 images. A corpus takes the first that can hold it.
FORMAT, PAIRS_FORMAT, CHECKSUMS_FORMAT = 4, 3, 2
MANIFEST = "corpus.json"  # written last
UNFINISHED = "unfinished.json"  # the progress so far, until the manifest is written
IDS, OFFSETS, LABELS, CHECKSUMS = ".tokens", ".offsets", ".labels", ".checksums"
IMAGES, IMAGE_INDEX = ".images", ".image_index"
OFFSET_TYPE = "<i8"
ID_TYPES = {"uint16": "<u2", "uint32": "<u4"}

Kind = Literal["text", "chat", "preference"]
NonNegative = Annotated[int, Ge(0)]

_REMEDY = "Restore the corpus, or prepare it again"


@dataclass(frozen=True)
class Shard:
    """A shard's entry in the manifest."""

    name: Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$")]  # never outside the folder
    documents: NonNegative
    tokens: NonNegative
    # From format 4 on.
    images: NonNegative = 0
    image_bytes: NonNegative = 0


@dataclass(frozen=True)
class TokenizerRecord:
    """The tokenizer's entry in the manifest."""

    name: str
    fingerprint: str
    vocab_size: NonNegative
    end_token: NonNegative | None  # None for conversations, which their template ends


@dataclass(frozen=True)
class Manifest:
    """The contents of `corpus.json`."""

    format: int
    kind: Kind
    dtype: Literal["uint16", "uint32"]
    tokenizer: TokenizerRecord
    shards: list[Shard]
    counts: dict[str, int]
    recipe: str  # a digest of the inputs and the settings
    # From format 2 on.
    crc32: NonNegative | None = None  # of all shards' ids, in order
    stop_tokens: list[NonNegative] | None = (
        None  # the ids that end the labelled turns of conversations
    )
    images: ImageSettings | None = None  # from format 4 on

    def to_json(self) -> str:
        """Return the file's text, which has no key of a later format than its own."""
        content = asdict(self)
        if self.images is None:
            del content["images"]
            for shard in content["shards"]:
                del shard["images"], shard["image_bytes"]
        return json.dumps(content, indent=1) + "\n"


def is_prepared(folder: DataPath) -> bool:
    """Return whether the folder holds a prepared corpus, finished or not."""
    if (folder / UNFINISHED).is_file() or (folder / f"00000{OFFSETS}").is_file():
        return True
    return (folder / MANIFEST).is_file() and any(folder.glob(f"*{IDS}"))


def read_manifest(key: str, folder: DataPath) -> Manifest:
    """Read and validate a corpus's manifest. `key` names the path's setting in errors."""
    path = folder / MANIFEST
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
        if isinstance(version, int) and version > FORMAT:
            raise UserError(
                f"{key}: {path} says data format {version}, and this meshmoe reads up to format "
                f"{FORMAT}. Upgrade meshmoe."
            )
        manifest = TypeAdapter(Manifest).validate_python(content)
        if manifest.images and min(manifest.images.patch_size, manifest.images.merge_size) < 1:
            raise ValueError
        if any(shard.images for shard in manifest.shards) != (manifest.images is not None):
            raise ValueError
        return manifest
    except FileNotFoundError:
        raise UserError(
            f"{key}: {folder} is unfinished: it has no {MANIFEST}. Run its `meshmoe prepare` "
            "command again, which resumes after the last complete shard."
        ) from None
    except OSError as error:
        raise UserError(f"{key}: cannot read {path}: {error.strerror}.") from None
    except (ValueError, ValidationError, KeyError, TypeError, RecursionError):
        raise UserError(f"{key}: {path} is damaged. Restore it, or prepare again.") from None


def file_sizes(shard: Shard, kind: Kind, dtype: str, version: int) -> dict[str, int]:
    """Return the size of each of a shard's files by suffix, in the order of their checksums."""
    sizes = {IDS: shard.tokens * np.dtype(dtype).itemsize, OFFSETS: 8 * (shard.documents + 1)}
    if kind != "text":
        sizes[LABELS] = shard.tokens
    if shard.images:
        sizes[IMAGE_INDEX] = shard.images * IMAGE_RECORD.itemsize
    if version > 1:
        sizes[CHECKSUMS] = 4 * sum(map(count_blocks, sizes.values()))
    if shard.images:  # each has its checksum in the index
        sizes[IMAGES] = shard.image_bytes
    return sizes


def find_fault(folder: DataPath, shard: Shard, sizes: dict[str, int]) -> str | None:
    """Describe the first file of a shard that is missing or has the wrong size, if any."""
    for suffix, written in sizes.items():
        name = shard.name + suffix
        try:
            if (size := (folder / name).stat().st_size) != written:
                return f"{name} has {size:,} bytes, and {written:,} were written"
        except OSError as error:
            return f"{name} cannot be read: {error.strerror}"
    return None


def _open_shard(
    folder: DataPath, shard: Shard, dtype: str, sizes: dict[str, int]
) -> dict[str, DiskArray]:
    """Return the arrays of a shard's files, by suffix."""
    shapes = {IDS: (ID_TYPES[dtype], shard.tokens), OFFSETS: (OFFSET_TYPE, shard.documents)}
    if LABELS in sizes:
        shapes[LABELS] = "?", shard.tokens
    if shard.images:
        shapes[IMAGE_INDEX] = "u1", sizes[IMAGE_INDEX]
    arrays, offset = {}, 0
    for suffix, shape in shapes.items():
        path, blocks = folder / (shard.name + suffix), count_blocks(sizes[suffix])
        if CHECKSUMS in sizes:
            checksums = DiskArray(path.with_suffix(CHECKSUMS), CHECKSUM_TYPE, blocks, offset)
            arrays[suffix] = DiskArray(path, *shape, checksums=checksums, remedy=_REMEDY)
            offset += 4 * blocks
        else:
            arrays[suffix] = DiskArray.stamped(path, *shape)
    if shard.images:
        path = folder / (shard.name + IMAGES)
        arrays[IMAGES] = DiskArray(path, "u1", shard.image_bytes, remedy=_REMEDY)
    return arrays


def open_prepared(key: str, folder: DataPath) -> Tokens:
    """Open a prepared corpus. File sizes are checked now, and contents as they are read."""
    if isinstance(folder, RemotePath):
        folder.listing()  # or each file of each shard would take a request
        note_remote_corpus(folder)
    manifest, parts, image_shards = read_manifest(key, folder), [], []
    first_tokens = itertools.accumulate((shard.tokens for shard in manifest.shards), initial=0)
    for shard, first_token in zip(manifest.shards, first_tokens, strict=False):
        sizes = file_sizes(shard, manifest.kind, manifest.dtype, manifest.format)
        if fault := find_fault(folder, shard, sizes):
            raise UserError(f"{key}: {folder} is damaged: {fault}. Restore it, or prepare again.")
        arrays = _open_shard(folder.absolute(), shard, manifest.dtype, sizes)
        parts.append(Part(arrays[IDS], arrays[OFFSETS], arrays.get(LABELS)))
        if shard.images:
            image_shards.append(ImageShard(first_token, arrays[IMAGE_INDEX], arrays[IMAGES]))
    record = manifest.tokenizer
    stops = manifest.stop_tokens if record.end_token is None else [record.end_token]
    info = PreparedInfo(
        record.name,
        record.fingerprint,
        record.vocab_size,
        tokenizer_path=BYTES if record.name == BYTES and manifest.kind == "text" else str(folder),
        stop_tokens=None if stops is None else tuple(stops),
        checksum=None if manifest.crc32 is None else f"{manifest.dtype}:{manifest.crc32}",
        has_pairs=manifest.kind == "preference",
    )
    images = None if manifest.images is None else ImageStore(manifest.images, image_shards)
    return Tokens(f"{key}: {folder}", parts, info, images=images)
