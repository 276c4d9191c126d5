"""What `meshmoe prepare` prints: samples, and the counts at its end."""

import itertools
import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from meshmoe.trainer.data import prepared
from meshmoe.trainer.data.packing import Packing
from meshmoe.trainer.data.prepare.chat import SPELLS_A_TOKEN, SPLIT
from meshmoe.trainer.data.prepare.encode import BAD, EMPTY, Encoder
from meshmoe.trainer.data.prepare.run import batches_from, require_good_rows
from meshmoe.trainer.data.prepared import Manifest
from meshmoe.trainer.errors import UserError

_MOST_SHOWN = 1000  # tokens of a text, all of which are labels
_USUAL_LENGTHS = [1 << power for power in range(7, 14)]


def samples(files: Sequence[Path], encoder: Encoder) -> Iterator[str]:
    """Each document as its tokens spell it, with its labels in brackets."""
    number = 0
    opening, closing = "⟦⟧" if sys.stdout.encoding.lower().startswith("utf") else ("[[", "]]")
    for _, batch in batches_from(files, encoder.options):
        require_good_rows(encoded := encoder(batch), encoder.options)
        for start, stop in itertools.pairwise([0, *encoded.lengths.cumsum()]):
            ids, rest = encoded.ids[start:stop].tolist(), ""
            if encoded.labelled is None:
                labelled, rest = [True] * len(ids), " ..." * (len(ids) > _MOST_SHOWN)
            else:
                labelled = encoded.labelled[start:stop].tolist()
            pairs = list(zip(ids, labelled, strict=True))[: _MOST_SHOWN if rest else None]
            text = "".join(
                f"{opening * label}{encoder.tokenizer.decode([n for n, _ in run])}{closing * label}"
                for label, run in itertools.groupby(pairs, lambda pair: pair[1])
            )
            counts = f"{len(ids):,} tokens, {sum(labelled):,} labelled"
            yield f"--- {(number := number + 1)}, of {batch.path}: {counts}\n{text}{rest}\n"
    if not number:
        raise UserError(f"There is no document in {files[0]}{' ...' * (len(files) > 1)}.")


def closing_lines(manifest: Manifest, out: Path, seq_length: int | None) -> Iterator[str]:
    counts, chat, shards = Counter(manifest.counts), manifest.kind == "chat", len(manifest.shards)
    labelled = f" ({counts['labelled']:,} labelled)" * chat
    yield (
        f"wrote    {counts['documents']:,} documents, {counts['tokens']:,} tokens{labelled}, in "
        f"{shards} shard{'s' * (shards > 1)}"
    )
    empty, bad = counts[EMPTY], counts[BAD]
    yield f"skipped  {empty + bad:,} rows: {empty:,} empty, {bad:,} bad"
    if count := counts[SPELLS_A_TOKEN]:
        yield f"note     {count:,} conversations spell a special token, which stays text"
    if count := counts[SPLIT]:
        yield (
            f"note     {count:,} conversations became several documents, as the template writes "
            "an earlier turn otherwise than the model would"
        )
    if manifest.format < prepared.FORMAT:
        yield f"note     this is format {manifest.format}. Prepare into a new folder for checksums"
    if seq_length and not chat:
        yield "note     --seq-length does nothing here: text fills rows of any length"
    if chat:
        lengths = Counter[int]()
        for shard in manifest.shards:
            edges = np.fromfile(out / (shard.name + prepared.OFFSETS), prepared.OFFSET_TYPE)
            lengths.update(np.diff(edges).tolist())
        enough = sum(room < max(lengths) for room in _USUAL_LENGTHS)
        for room in [seq_length] if seq_length else _USUAL_LENGTHS[: enough + 1][-3:]:
            yield f"packs    {Packing(lengths, room)}"
    length = f" train.seq_length={seq_length}" if chat and seq_length else ""
    yield f"next     meshmoe train data=tokens {shlex.quote(f'data.path={out}')}{length}"
