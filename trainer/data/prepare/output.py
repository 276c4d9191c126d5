"""Writes a part shard by shard, so that a killed command loses one shard at most."""

import zlib
from collections import Counter

import numpy as np

from meshmoe.trainer.data import prepared
from meshmoe.trainer.data.arrays import BlockChecksums
from meshmoe.trainer.data.images import IMAGE_RECORD
from meshmoe.trainer.data.prepare.encode import Encoded
from meshmoe.trainer.data.prepare.folder import NewFile
from meshmoe.trainer.data.prepare.image_files import CheckedImage
from meshmoe.trainer.data.prepare.parts import Part
from meshmoe.trainer.data.prepare.progress import (
    CHECKSUMMED,
    Cursor,
    Milestone,
    Progress,
    shard_name,
)
from meshmoe.trainer.data.prepared import Kind, Shard

_SHARD_IMAGE_BYTES = 1 << 31  # a shard ends at this size too, however few tokens it has


class Writer:
    """Appends encoded batches to the shards of one part."""

    def __init__(self, progress: Progress, part: Part, record: list[Milestone]) -> None:
        """Continue after the last milestone of `record`, if it has any."""
        self._progress, self.part, self._record = progress, part, list(record)
        self._shard_tokens = progress.recipe.encoder.options.shard_tokens
        self.cursor: Cursor = (0, 0)
        self.kind: Kind | None = None
        self.counts, self._crc32, self._stop_tokens = Counter[str](), 0, set[int]()
        if record:
            last = record[-1]
            self.cursor, self.kind, self.counts = last.cursor, last.kind, Counter(last.counts)
            self._crc32, self._stop_tokens = last.crc32, set(last.stop_tokens)
        self._files: dict[str, NewFile] = {}
        self._checksums: dict[str, BlockChecksums] = {}
        # In the current shard.
        self._documents = self._tokens = self._images = self._image_bytes = 0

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
            self._reach_milestone()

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
            # Not before a batch has been encoded, so that a wrong flag leaves the folder free.
            self._progress.claim()
            name = shard_name(self.part, len(self._record)) + suffix
            self._files[suffix] = self._progress.folder.open(name)
            self._checksums[suffix] = BlockChecksums()
        self._files[suffix].write(data)
        if suffix in CHECKSUMMED:
            self._checksums[suffix].add(data)

    def _end_shard(self) -> Shard:
        checksums = [
            self._checksums[suffix].array() for suffix in CHECKSUMMED if suffix in self._files
        ]
        self._write(prepared.CHECKSUMS, np.concatenate(checksums).data)
        for file in self._files.values():
            file.commit()
        self._files.clear()
        sizes = self._documents, self._tokens, self._images, self._image_bytes
        self._documents = self._tokens = self._images = self._image_bytes = 0
        return Shard(shard_name(self.part, len(self._record)), *sizes)

    def _reach_milestone(self) -> None:
        """End the current shard, if one has begun, and record how far the part has got."""
        shard = self._end_shard() if self._documents else None
        digest = self._progress.recipe.part_digest(self.part, self.cursor[0], self.counts)
        totals = dict(self.counts), self._crc32, sorted(self._stop_tokens)
        self._record.append(Milestone(shard, self.kind, self.cursor, digest, *totals))
        self._progress.save(self.part, self._record)

    def finish(self) -> None:
        """Write the last shard, and record the part as done."""
        self.cursor = len(self.part.inputs), 0
        self._reach_milestone()

    def close(self) -> None:
        """Discard the current shard, if one has begun."""
        while self._files:
            self._files.popitem()[1].discard()
