"""Writes a corpus shard by shard, so that a killed command loses one shard at most.

After each shard, `unfinished.json` records how far the inputs have been read, with a digest of the
options and of those inputs. A later command keeps the shards whose digest still matches, and
continues after them. The manifest is written last, and marks the corpus as finished.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from pydantic import TypeAdapter

from meshmoe.trainer import hub
from meshmoe.trainer.data import prepared
from meshmoe.trainer.data.arrays import BlockChecksums
from meshmoe.trainer.data.images import IMAGE_RECORD
from meshmoe.trainer.data.pixels import ImageSettings
from meshmoe.trainer.data.prepare.encode import BAD, IMAGES, Encoded, Encoder
from meshmoe.trainer.data.prepare.image_files import CheckedImage
from meshmoe.trainer.data.prepare.options import IMAGE_SIZES
from meshmoe.trainer.data.prepared import Kind, Manifest, Shard, TokenizerRecord
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import LOCK, replace_file

Cursor = tuple[int, int]  # a file's index, and how many of its batches are done

_SHARD_IMAGE_BYTES = 1 << 31  # a shard ends at this size too, however few tokens it has
_CHECKSUMMED = prepared.IDS, prepared.OFFSETS, prepared.LABELS, prepared.IMAGE_INDEX
_SUFFIXES = *_CHECKSUMMED, prepared.CHECKSUMS, prepared.IMAGES
_SHARD_FILE = re.compile(rf"\d+({'|'.join(map(re.escape, _SUFFIXES))})")


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


class Recipe:
    """Digests that tell whether what is on disk came from these options and these files."""

    def __init__(self, files: Sequence[Path], encoder: Encoder) -> None:
        options, tokenizer_files = encoder.options, encoder.tokenizer.files
        # The limits are left out, so that adding --skip-bad after an error keeps earlier shards.
        without_limits = replace(options, skip_bad=False, max_document_size=0)
        settings = asdict(without_limits)
        del settings["template_file"]
        for key in ("image_field", *IMAGE_SIZES):  # earlier versions' digests lack them
            if settings[key] is None:
                del settings[key]
        self.command = _digest(
            settings, sorted(tokenizer_files.items()), [f.resolve() for f in files]
        )
        self._limits = options.skip_bad, options.max_document_size
        self._processor_files = sorted(encoder.processor_files.items())
        stamps = ((stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files))
        # For each file, a digest of the command and of the files up to it.
        self._up_to = list(itertools.accumulate(stamps, _digest, initial=self.command))[1:]

    def digest(self, file: int, counts: Mapping[str, int]) -> str:
        """Return the digest for output made from the files up to index `file`.

        The limits count only if a row was skipped, and the image processor only if it was used.
        """
        processor = self._processor_files if counts.get(IMAGES) else []
        return _digest(self._up_to[file], counts.get(BAD) and self._limits, *processor)


@dataclass(frozen=True)
class _FinishedShard:
    """A finished shard, and the state from which the next one continues."""

    shard: Shard
    kind: Kind
    place: Cursor
    recipe: str
    # Totals, from the first shard on.
    counts: dict[str, int]
    crc32: int
    stop_tokens: list[int]


@dataclass(frozen=True)
class _Unfinished:
    """The contents of `unfinished.json`."""

    command: str
    done: list[_FinishedShard]


def already_prepared(folder: Path, recipe: Recipe) -> Manifest | None:
    """Return the manifest if the folder holds this recipe's finished corpus.

    Return None if it is empty or unfinished, and refuse a folder that holds anything else.
    """
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--out: {folder} is a file. Give a folder.")
    names = {path.name for path in folder.glob("[!.]*")}
    if not names or prepared.UNFINISHED in names:
        return None
    if prepared.MANIFEST not in names:
        raise UserError(f"--out: {folder} is not empty. Choose a new folder.")
    manifest = prepared.read_manifest("--out", folder)
    if manifest.recipe != recipe.digest(-1, manifest.counts):
        raise UserError(
            f"--out: {folder} holds a corpus made from other files or settings. Choose a new "
            "folder, or delete that one."
        )
    prepared.open_prepared("--out", folder)
    return manifest


class Writer:
    """Appends encoded batches to shards. The caller must hold the folder's lock."""

    def __init__(self, folder: Path, recipe: Recipe, dtype: str, shard_tokens: int) -> None:
        """Keep the usable shards of an earlier attempt, and delete the rest of its output."""
        self._folder, self._recipe = folder, recipe
        self._dtype, self._shard_tokens = dtype, shard_tokens
        self.finished = self._usable_shards()
        self.cursor: Cursor = (0, 0)
        self.kind: Kind | None = None
        self.counts, self._crc32, self._stop_tokens = Counter[str](), 0, set[int]()
        if self.finished:
            last = self.finished[-1]
            self.cursor, self.kind, self.counts = last.place, last.kind, Counter(last.counts)
            self._crc32, self._stop_tokens = last.crc32, set(last.stop_tokens)
        self._files: dict[str, IO[bytes]] = {}
        self._checksums: dict[str, BlockChecksums] = {}
        # In the current shard.
        self._documents = self._tokens = self._images = self._image_bytes = 0
        self._save_progress()
        kept_shards = {entry.shard.name for entry in self.finished}
        for path in folder.iterdir():
            stale = _SHARD_FILE.fullmatch(path.name) and path.stem not in kept_shards
            if stale or path.name in (
                prepared.MANIFEST,
                *hub.TOKENIZER_FILES,
                *hub.PROCESSOR_FILES,
            ):
                path.unlink()

    def _usable_shards(self) -> list[_FinishedShard]:
        """Return the leading shards of an earlier attempt that are intact and still current."""
        try:
            text = (self._folder / prepared.UNFINISHED).read_bytes()
            earlier = TypeAdapter(_Unfinished).validate_json(text)
        except (FileNotFoundError, ValueError):
            return []
        if earlier.done and earlier.command != self._recipe.command:
            raise UserError(
                f"--out: {self._folder} holds the unfinished work of other files or settings. Run "
                "that command again, choose a new folder, or delete that one."
            )

        def is_usable(entry: _FinishedShard) -> bool:
            sizes = prepared.file_sizes(entry.shard, entry.kind, self._dtype, prepared.FORMAT)
            intact = not prepared.find_fault(self._folder, entry.shard, sizes)
            return intact and entry.recipe == self._recipe.digest(entry.place[0], entry.counts)

        return list(itertools.takewhile(is_usable, earlier.done))

    def _save_progress(self) -> None:
        state = asdict(_Unfinished(self._recipe.command, self.finished))
        replace_file(self._folder / prepared.UNFINISHED, json.dumps(state).encode())

    def add(self, encoded: Encoded, cursor: Cursor) -> None:
        """Append the batch that ends at `cursor`, and end the shard if it is full."""
        self.counts += encoded.counts
        self.cursor = cursor
        if not len(encoded.lengths):
            return
        ends = self._tokens + encoded.lengths.cumsum()
        self._write(prepared.IDS, encoded.ids.data)
        self._crc32 = zlib.crc32(encoded.ids.data, self._crc32)
        self._stop_tokens |= encoded.stop_tokens
        offsets = ends if self._documents else np.append(0, ends)
        self._write(prepared.OFFSETS, offsets.astype(prepared.OFFSET_TYPE).data)
        if encoded.loss_mask is not None:
            self._write(prepared.LABELS, encoded.loss_mask.data)
        if encoded.images:
            self._add_images(encoded.images)
        self._documents, self._tokens = self._documents + len(ends), int(ends[-1])
        if self._tokens >= self._shard_tokens or self._image_bytes >= _SHARD_IMAGE_BYTES:
            self._end_shard()

    def _add_images(self, images: list[tuple[int, CheckedImage]]) -> None:
        """Append a batch's image files, each once, and a record for each place that has one."""
        stored: dict[CheckedImage, tuple[int, int]] = {}  # the offset and the size
        records = []
        for start, image in images:
            if image not in stored:
                data = image.read()
                self._write(prepared.IMAGES, data)
                stored[image] = self._image_bytes, len(data)
                self._image_bytes += len(data)
            records.append((self._tokens + start, *stored[image], image.crc32, *image.grid))
        self._write(prepared.IMAGE_INDEX, np.array(records, IMAGE_RECORD).tobytes())
        self._images += len(records)

    def _write(self, suffix: str, data: bytes | memoryview) -> None:
        if suffix not in self._files:
            self._files[suffix] = (self._folder / f"{len(self.finished):05d}{suffix}").open("wb")
            self._checksums[suffix] = BlockChecksums()
        self._files[suffix].write(data)
        if suffix in _CHECKSUMMED:
            self._checksums[suffix].add(data)

    def _end_shard(self) -> None:
        assert self.kind is not None
        checksums = [
            self._checksums[suffix].array() for suffix in _CHECKSUMMED if suffix in self._files
        ]
        self._write(prepared.CHECKSUMS, np.concatenate(checksums).data)
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        self.close()
        sizes = self._documents, self._tokens, self._images, self._image_bytes
        shard = Shard(f"{len(self.finished):05d}", *sizes)
        recipe = self._recipe.digest(self.cursor[0], self.counts)
        totals = dict(self.counts), self._crc32, sorted(self._stop_tokens)
        self.finished.append(_FinishedShard(shard, self.kind, self.cursor, recipe, *totals))
        self._documents = self._tokens = self._images = self._image_bytes = 0
        self._save_progress()

    def finish(
        self,
        tokenizer: TokenizerRecord,
        tokenizer_files: Mapping[str, bytes],
        images: ImageSettings | None,
    ) -> Manifest:
        """Write the last shard, the tokenizer's files and then the manifest."""
        if self._documents:
            self._end_shard()
        for name, content in tokenizer_files.items():
            replace_file(self._folder / name, content)
        last = self.finished[-1]
        version = prepared.PAIRS_FORMAT if last.kind == "preference" else prepared.CHECKSUMS_FORMAT
        manifest = Manifest(
            prepared.FORMAT if images else version,
            last.kind,
            self._dtype,  # type: ignore[arg-type]
            tokenizer,
            shards=[entry.shard for entry in self.finished],
            counts=dict(sorted(self.counts.items())),
            recipe=self._recipe.digest(-1, self.counts),
            crc32=last.crc32,
            stop_tokens=None if last.kind == "text" else last.stop_tokens,
            images=images,
        )
        replace_file(self._folder / prepared.MANIFEST, manifest.to_json().encode())
        for name in (prepared.UNFINISHED, LOCK):
            (self._folder / name).unlink(missing_ok=True)
        return manifest

    def close(self) -> None:
        """Close the current shard's files."""
        while self._files:
            with contextlib.suppress(OSError):  # a finished shard has been flushed already
                self._files.popitem()[1].close()
