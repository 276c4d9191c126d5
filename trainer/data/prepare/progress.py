"""Keeps track of an unfinished corpus, in its own folder, which is all that its tasks share.

`unfinished.json` claims the folder for one command, and pins a dataset's commit. Each part has a
record of its finished shards, with digests of the options and the inputs that they came from. Only
the part's task writes it, so tasks need no lock. A later command keeps the shards whose digests
still match. The manifest is written last, and then the claim and the records are deleted.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from pydantic import TypeAdapter

from meshmoe.trainer.data import prepared
from meshmoe.trainer.data.prepare.folder import WORK, Folder
from meshmoe.trainer.data.prepare.hub_dataset import DatasetRecord
from meshmoe.trainer.data.prepare.parts import Part
from meshmoe.trainer.data.prepare.recipe import Recipe
from meshmoe.trainer.data.prepared import MANIFEST, UNFINISHED, Kind, Manifest, Shard
from meshmoe.trainer.errors import UserError, listed

Cursor = tuple[int, int]  # the position of one of a part's inputs, and how many batches are done

CHECKSUMMED = prepared.IDS, prepared.OFFSETS, prepared.LABELS, prepared.IMAGE_INDEX
_SUFFIXES = *CHECKSUMMED, prepared.CHECKSUMS, prepared.IMAGES
_SHARD_FILE = re.compile(rf"(?:part(\d+)-)?\d+(?:{'|'.join(map(re.escape, _SUFFIXES))})")
_STARTED, _DONE = ".json", ".done"  # a record's suffix, so that a listing shows what is done


def shard_name(part: Part, number: int) -> str:
    """Name a part's shard, without knowing how many the other parts have."""
    return f"part{part.index:05d}-{number:05d}" if part.index else f"{number:05d}"


def part_of_file(name: str) -> int | None:
    """Return the index of the part that a shard's file belongs to, or None for any other file."""
    match = _SHARD_FILE.fullmatch(name)
    return int(match[1] or 0) if match else None


@dataclass(frozen=True)
class Milestone:
    """The end of a shard or of a part, and the state from which the part continues."""

    shard: Shard | None  # None at the end of a part that has no further document
    kind: Kind | None
    cursor: Cursor
    recipe: str
    # Totals, from the start of the part.
    counts: dict[str, int]
    crc32: int
    stop_tokens: list[int]


def is_complete(part: Part, record: Sequence[Milestone]) -> bool:
    """Return whether a record reaches the end of its part."""
    return bool(record) and record[-1].cursor[0] == len(part.inputs)


@dataclass(frozen=True)
class _Claim:
    """The contents of `unfinished.json`."""

    command: str
    inputs: str = ""
    flags: dict[str, str] = field(default_factory=dict)
    by_tasks: bool = False
    dataset: DatasetRecord | None = None


class OtherCommit(UserError):
    """Another task has pinned another commit of the same revision, since this one resolved it."""


def pinned_dataset(folder: Folder) -> DatasetRecord | None:
    """Return the dataset that the folder's corpus, finished or not, is made from."""
    for name in (UNFINISHED, MANIFEST):  # the claim is deleted only after the manifest is written
        (content,) = folder.read([name])
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return TypeAdapter(DatasetRecord).validate_python(json.loads(content or "")["dataset"])
    return None


def record_sizes(folder: Folder, parts: range) -> dict[str, int]:
    """Return the sizes of the records of the parts with these indices. Each shard changes them."""
    stems = {f"{index:05d}" for index in parts}
    return {name: size for name, size in folder.sizes(WORK).items() if name.split(".")[0] in stems}


class Progress:
    """Reads and writes the claim and the records of one recipe's corpus."""

    def __init__(self, folder: Folder, recipe: Recipe, *, by_tasks: bool) -> None:
        self.folder, self.recipe = folder, recipe
        self._claim = _Claim(recipe.command, recipe.inputs, recipe.flags, by_tasks, recipe.dataset)
        self._has_claimed = False

    def finished(self) -> Manifest | None:
        """Return the manifest if there is one, and refuse that of another recipe."""
        if self.folder.read([MANIFEST]) == [None]:
            return None
        manifest = prepared.read_manifest("--out", self.folder.path)  # type: ignore[arg-type]
        if manifest.recipe != self.recipe.corpus_digest(manifest.counts):
            raise UserError(
                f"--out: {self.folder} holds a corpus made from other files or settings. Choose a "
                "new folder, or delete that one."
            )
        return manifest

    def inspect(self, *, locked: bool = False) -> Manifest | None:
        """Return the manifest of this recipe's finished corpus, or None if there is work to do.

        A folder that holds anything else is refused. But with the folder `locked`, the claim of a
        single process that failed before its first shard is dropped.
        """
        # A task that joins others lists nothing, as they may have written many thousand files.
        sizes = self.folder.sizes() if locked or self._read_claim() is None else {}
        # In this order, another task's progress in between cannot make the files look foreign.
        claim, manifest = self._read_claim(), self.finished()
        if manifest is not None:
            self._require_intact(manifest, sizes if MANIFEST in sizes else self.folder.sizes())
        elif claim is None:
            if sizes and UNFINISHED not in sizes:
                raise UserError(f"--out: {self.folder} is not empty. Choose a new folder.")
            self.folder.remove([UNFINISHED] if sizes else [])  # it is damaged
        elif locked and not claim.by_tasks and set(sizes) == {UNFINISHED}:
            self.folder.remove([UNFINISHED])
        else:
            self._require_same_command(claim)
        return manifest

    def claim(self) -> None:
        """Claim the folder before anything else is written, or join the tasks that have."""
        if self._has_claimed:
            return
        self.folder.create(UNFINISHED, json.dumps(asdict(self._claim)).encode())
        if (claim := self._read_claim()) is not None:
            self._require_same_command(claim)
        try:
            self.finished()
        except UserError:  # another command has come and gone since `inspect`
            self.folder.remove([UNFINISHED])
            raise
        self._has_claimed = True

    def inputs_have_changed(self) -> bool:
        """Return whether an input's size or version differs from when the folder was claimed."""
        claim = self._read_claim()
        return claim is not None and claim.inputs != self.recipe.inputs

    def done_parts(self) -> list[Part]:
        """Return the parts that are recorded as done, without checking their records."""
        names = self.folder.sizes(WORK)
        return [part for part in self.recipe.parts if f"{part.index:05d}{_DONE}" in names]

    def load(self, parts: Sequence[Part]) -> list[list[Milestone]]:
        """Return the leading milestones of each part that are intact and still current."""
        names = {f"{WORK}/{name}" for name in self.folder.sizes(WORK)}
        paths = [
            next((path for path in self._record_paths(part) if path in names), "") for part in parts
        ]
        found = list(filter(None, paths))
        contents = dict(zip(found, self.folder.read(found), strict=True))
        sizes, adapter = self.folder.sizes() if found else {}, TypeAdapter(list[Milestone])
        records = []
        for part, path in zip(parts, paths, strict=True):
            try:
                record = adapter.validate_json(contents.get(path) or b"[]")
            except ValueError:
                record = []
            usable = (self._is_usable(part, milestone, sizes) for milestone in record)
            records.append(record[: len(list(itertools.takewhile(bool, usable)))])
        return records

    def unfinished(self, parts: Sequence[Part]) -> list[tuple[Part, list[Milestone]]]:
        """Return those of the parts that have work left, each with its usable milestones."""
        pairs = zip(parts, self.load(parts), strict=True)
        return [(part, record) for part, record in pairs if not is_complete(part, record)]

    def rewind(self, unfinished: Sequence[tuple[Part, list[Milestone]]]) -> None:
        """Cut stored records back to these, so that none vouches for a shard that is replaced."""
        names = {f"{WORK}/{name}" for name in self.folder.sizes(WORK)}
        for part, record in unfinished:
            done, started = self._record_paths(part)
            if names & {done, started}:
                self.save(part, record)
                self.folder.remove([done])

    def save(self, part: Part, record: Sequence[Milestone]) -> None:
        """Store a part's record."""
        self.claim()
        done, started = self._record_paths(part)
        content = json.dumps(list(map(asdict, record))).encode()
        self.folder.write(done if is_complete(part, record) else started, content)

    def clean_up(self) -> None:
        """Delete the records, any abandoned uploads and then the claim."""
        self.folder.clear_abandoned(lambda name: part_of_file(name) is not None)
        self.folder.remove_work()
        self.folder.remove([UNFINISHED])

    def _record_paths(self, part: Part) -> tuple[str, str]:
        return f"{WORK}/{part.index:05d}{_DONE}", f"{WORK}/{part.index:05d}{_STARTED}"

    def _read_claim(self) -> _Claim | None:
        (content,) = self.folder.read([UNFINISHED])
        try:
            return TypeAdapter(_Claim).validate_json(content or b"")
        except ValueError:
            return None

    def _require_same_command(self, claim: _Claim) -> None:
        ours, theirs = self._claim, claim
        if ours.command == theirs.command:
            return
        keys = {*ours.flags, *theirs.flags} if theirs.flags else ()
        differing = sorted(key for key in keys if ours.flags.get(key) != theirs.flags.get(key))
        detail = f" It differs in {listed(differing)}." if differing else ""
        error = UserError
        if ours.dataset and theirs.dataset and ours.dataset.commit != theirs.dataset.commit:
            detail += f" It reads {theirs.dataset.name} at {theirs.dataset.commit}."
            error = OtherCommit if ours.dataset.revision == theirs.dataset.revision else UserError
        raise error(
            f"--out: {self.folder} holds the unfinished work of other files or settings.{detail} "
            "Run that command again, choose a new folder, or delete that one."
        )

    def _is_usable(self, part: Part, milestone: Milestone, sizes: Mapping[str, int]) -> bool:
        if milestone.recipe != self.recipe.part_digest(part, milestone.cursor[0], milestone.counts):
            return False
        if milestone.shard is None or milestone.kind is None:
            return True
        dtype = self.recipe.encoder.dtype
        written = prepared.file_sizes(milestone.shard, milestone.kind, dtype, prepared.FORMAT)
        return _wrong_file(milestone.shard, written, sizes) is None

    def _require_intact(self, manifest: Manifest, sizes: Mapping[str, int]) -> None:
        for shard in manifest.shards:
            written = prepared.file_sizes(shard, manifest.kind, manifest.dtype, manifest.format)
            if name := _wrong_file(shard, written, sizes):
                raise UserError(
                    f"--out: {self.folder} is damaged: {name} is missing or has the wrong size. "
                    "Restore it, or delete the folder and prepare again."
                )


def _wrong_file(shard: Shard, written: Mapping[str, int], sizes: Mapping[str, int]) -> str | None:
    """Return the first of a shard's files that does not have the size that was written."""
    expected = {shard.name + suffix: size for suffix, size in written.items()}
    return next((name for name, size in expected.items() if sizes.get(name) != size), None)
