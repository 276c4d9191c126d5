"""Writes a corpus a shard at a time, so that a killed command loses one shard at most."""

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
from meshmoe.trainer.data.prepare.encode import BAD, Encoded
from meshmoe.trainer.data.prepare.options import Options
from meshmoe.trainer.data.prepared import Kind, Manifest, Shard, TokenizerRecord
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.folder import LOCK, replace_file

Place = tuple[int, int]  # a file's number, and how many of its batches are done

_SUFFIXES = prepared.IDS, prepared.OFFSETS, prepared.LABELS, prepared.CHECKSUMS
_SHARD_FILE = re.compile(rf"\d+({'|'.join(map(re.escape, _SUFFIXES))})")


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


class Recipe:
    """Tells whether what is on disk came from this command and these very files."""

    def __init__(self, files: Sequence[Path], options: Options, kept: Mapping[str, bytes]) -> None:
        # Neither limit changes a shard for which no row was skipped.
        loose = replace(options, skip_bad=False, max_document_size=0)
        settings = {key: value for key, value in asdict(loose).items() if key != "template_file"}
        self.command = _digest(settings, sorted(kept.items()), [f.resolve() for f in files])
        self._limits = options.skip_bad, options.max_document_size
        stamps = ((stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files))
        self._up_to = list(itertools.accumulate(stamps, _digest, initial=self.command))[1:]

    def of(self, file: int, counts: Mapping[str, int]) -> str:
        """Of all that is made from the files up to this one."""
        return _digest(self._up_to[file], counts.get(BAD) and self._limits)


@dataclass(frozen=True)
class _Done:
    shard: Shard
    kind: Kind
    place: Place
    recipe: str
    # From the first shard on.
    counts: dict[str, int]
    crc32: int
    stop_tokens: list[int]


@dataclass(frozen=True)
class _Unfinished:
    command: str
    done: list[_Done]


def already_prepared(folder: Path, recipe: Recipe) -> Manifest | None:
    """Refuses a folder that holds anything else."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--out: {folder} is a file. Give a folder.")
    names = {path.name for path in folder.glob("[!.]*")}
    if not names or prepared.UNFINISHED in names:
        return None
    if prepared.MANIFEST not in names:
        raise UserError(f"--out: {folder} is not empty. Choose a new folder.")
    manifest = prepared.read_manifest("--out", folder)
    if manifest.recipe != recipe.of(-1, manifest.counts):
        raise UserError(
            f"--out: {folder} holds a corpus made from other files or settings. Choose a new "
            "folder, or delete that one."
        )
    prepared.open_prepared("--out", folder)
    return manifest


class Writer:
    def __init__(self, folder: Path, recipe: Recipe, dtype: str, shard_tokens: int) -> None:
        """Takes over the whole shards that are there. The caller holds the folder's lock."""
        self._folder, self._recipe, self._dtype, self._size = folder, recipe, dtype, shard_tokens
        self.done = self._whole_shards()
        last = self.done[-1] if self.done else None
        self.place: Place = last.place if last else (0, 0)
        self.kind: Kind | None = last.kind if last else None
        self.counts = Counter(last.counts if last else {})
        self._crc32, self._stop_tokens = (last.crc32, {*last.stop_tokens}) if last else (0, set())
        self._open: dict[str, IO[bytes]] = {}
        self._checksums: dict[str, BlockChecksums] = {}
        self._documents = self._tokens = 0
        self._note_progress()
        kept = {one.shard.name for one in self.done}
        for path in folder.iterdir():
            stale = _SHARD_FILE.fullmatch(path.name) and path.stem not in kept
            if stale or path.name in (prepared.MANIFEST, *hub.TOKENIZER_FILES):
                path.unlink()

    def _whole_shards(self) -> list[_Done]:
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

        def holds(one: _Done) -> bool:
            sizes = prepared.file_sizes(one.shard, one.kind, self._dtype, prepared.FORMAT)
            whole = not prepared.find_fault(self._folder, one.shard, sizes)
            return whole and one.recipe == self._recipe.of(one.place[0], one.counts)

        return list(itertools.takewhile(holds, earlier.done))

    def _note_progress(self) -> None:
        state = asdict(_Unfinished(self._recipe.command, self.done))
        replace_file(self._folder / prepared.UNFINISHED, json.dumps(state).encode())

    def add(self, encoded: Encoded, place: Place) -> None:
        self.counts += encoded.counts
        self.place = place
        if not len(encoded.lengths):
            return
        ends = self._tokens + encoded.lengths.cumsum()
        self._write(prepared.IDS, encoded.ids)
        self._crc32 = zlib.crc32(encoded.ids.data, self._crc32)
        self._stop_tokens |= encoded.stop_tokens
        offsets = ends if self._documents else np.append(0, ends)
        self._write(prepared.OFFSETS, offsets.astype(prepared.OFFSET_TYPE))
        if encoded.labelled is not None:
            self._write(prepared.LABELS, encoded.labelled)
        self._documents, self._tokens = self._documents + len(ends), int(ends[-1])
        if self._tokens >= self._size:
            self._end_shard()

    def _write(self, suffix: str, array: np.ndarray) -> None:
        if suffix not in self._open:
            self._open[suffix] = (self._folder / f"{len(self.done):05d}{suffix}").open("wb")
            self._checksums[suffix] = BlockChecksums()
        self._open[suffix].write(array.data)
        self._checksums[suffix].add(array.data)

    def _end_shard(self) -> None:
        assert self.kind is not None
        checksums = [self._checksums[suffix].array() for suffix in self._open]
        self._write(prepared.CHECKSUMS, np.concatenate(checksums))
        for file in self._open.values():
            file.flush()
            os.fsync(file.fileno())
        self.close()
        shard = Shard(f"{len(self.done):05d}", self._documents, self._tokens)
        recipe = self._recipe.of(self.place[0], self.counts)
        totals = dict(self.counts), self._crc32, sorted(self._stop_tokens)
        self.done.append(_Done(shard, self.kind, self.place, recipe, *totals))
        self._documents = self._tokens = 0
        self._note_progress()

    def finish(self, tokenizer: TokenizerRecord, kept: Mapping[str, bytes]) -> Manifest:
        if self._documents:
            self._end_shard()
        for name, content in kept.items():
            replace_file(self._folder / name, content)
        last = self.done[-1]
        manifest = Manifest(
            prepared.FORMAT,
            last.kind,
            self._dtype,  # type: ignore[arg-type]
            tokenizer,
            shards=[one.shard for one in self.done],
            counts=dict(sorted(self.counts.items())),
            recipe=self._recipe.of(-1, self.counts),
            crc32=last.crc32,
            stop_tokens=last.stop_tokens if last.kind == "chat" else None,
        )
        text = json.dumps(asdict(manifest), indent=1) + "\n"
        replace_file(self._folder / prepared.MANIFEST, text.encode())
        for name in (prepared.UNFINISHED, LOCK):
            (self._folder / name).unlink(missing_ok=True)
        return manifest

    def close(self) -> None:
        while self._open:
            with contextlib.suppress(OSError):  # what matters has been flushed
                self._open.popitem()[1].close()
