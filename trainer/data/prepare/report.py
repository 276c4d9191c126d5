"""Formats what `meshmoe prepare` shows: sample documents for `--show`, and the final summary."""

import itertools
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from meshmoe.trainer.data import prepared
from meshmoe.trainer.data.images import IMAGE_RECORD, describe_images
from meshmoe.trainer.data.packing import Packing
from meshmoe.trainer.data.prepare.assemble import name_inputs
from meshmoe.trainer.data.prepare.batches import LineCounts
from meshmoe.trainer.data.prepare.chat import SPELLS_A_TOKEN, SPLIT
from meshmoe.trainer.data.prepare.documents import part_batches, require_good_rows
from meshmoe.trainer.data.prepare.encode import BAD, EMPTY, TIED
from meshmoe.trainer.data.prepare.inputs import reading
from meshmoe.trainer.data.prepare.recipe import Recipe
from meshmoe.trainer.data.prepared import Manifest
from meshmoe.trainer.data.processor import image_token
from meshmoe.trainer.data.tokenizer import Tokenizer
from meshmoe.trainer.display import human_bytes
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import Location, requesting

_MAX_SHOWN_TOKENS = 1000  # of a text. A conversation is shown in full.
_COMMON_SEQ_LENGTHS = [1 << power for power in range(7, 14)]


def samples(recipe: Recipe) -> Iterator[str]:
    """Yield each document, decoded from its tokens, with its labels in brackets."""
    number, encoder, line_counts = 0, recipe.encoder, LineCounts()
    parts = (part_batches(part, encoder.options, line_counts) for part in recipe.parts)
    for _, batch in itertools.chain.from_iterable(parts):
        encoded = encoder(batch)
        require_good_rows(encoded, encoder.options)
        for start, stop in itertools.pairwise([0, *encoded.lengths.cumsum()]):
            ids = encoded.ids[start:stop].tolist()
            if encoded.loss_mask is None:
                loss_mask, shown = [True] * len(ids), ids[:_MAX_SHOWN_TOKENS]
            else:
                loss_mask, shown = encoded.loss_mask[start:stop].tolist(), ids
            text = _bracket_labels(encoder.tokenizer, shown, loss_mask)
            if encoded.images:
                text = _count_repeats(text, image_token(encoder.tokenizer))
            if len(shown) < len(ids):
                text += " ..."
            number += 1
            counts = f"{len(ids):,} tokens, {sum(loss_mask):,} labelled"
            side = (
                f", {'chosen' if number % 2 else 'rejected'}" if batch.fields.is_preference else ""
            )
            yield f"--- {number}{side}, of {batch.path}: {counts}\n{text}\n"
    if not number:
        raise UserError(f"There is no document in {name_inputs(recipe.files)}.")


def _count_repeats(text: str, token: str) -> str:
    """Write each run of a token once, followed by its length."""
    runs = f"(?:{re.escape(token)}){{2,}}"
    return re.sub(runs, lambda run: f"{token}*{len(run[0]) // len(token)}", text)


def _bracket_labels(tokenizer: Tokenizer, ids: list[int], loss_mask: list[bool]) -> str:
    opening, closing = "⟦⟧" if sys.stdout.encoding.lower().startswith("utf") else ("[[", "]]")
    parts = []
    for is_label, run in itertools.groupby(zip(ids, loss_mask, strict=False), lambda pair: pair[1]):
        text = tokenizer.decode([token_id for token_id, _ in run])
        parts.append(f"{opening}{text}{closing}" if is_label else text)
    return "".join(parts)


def summary(manifest: Manifest, out: Location, seq_length: int | None) -> Iterator[str]:
    """Yield the lines that say what was written, what was skipped, and how to train on it."""
    counts, is_chat = Counter(manifest.counts), manifest.kind != "text"
    has_pairs = manifest.kind == "preference"
    written = f"{counts['documents']:,} documents"
    if has_pairs:
        written = f"{counts['documents'] // 2:,} pairs"
    labelled = f" ({counts['labelled']:,} labelled)" if is_chat else ""
    shards = "1 shard" if len(manifest.shards) == 1 else f"{len(manifest.shards)} shards"
    yield (f"wrote    {written}, {counts['tokens']:,} tokens{labelled}, in {shards}")
    yield from _describe_images(manifest, out)
    empty, bad = counts[EMPTY], counts[BAD]
    yield f"skipped  {empty + bad:,} rows: {empty:,} empty, {bad:,} bad"
    if count := counts[SPELLS_A_TOKEN]:
        yield f"note     {count:,} conversations spell a special token, which stays text"
    if count := counts[SPLIT]:
        yield (
            f"note     {count:,} conversations became several documents, as the template writes "
            "an earlier turn differently from how the model would generate it"
        )
    if count := counts[TIED]:
        yield f"note     {count:,} of the empty rows have the same chosen and rejected answer"
    if manifest.format < prepared.CHECKSUMS_FORMAT:
        yield f"note     this is format {manifest.format}. Prepare into a new folder for checksums"
    if seq_length and not is_chat:
        yield "note     --seq-length does nothing here: text fills rows of any length"
    if is_chat:
        yield from (f"packs    {packing}" for packing in _packings(manifest, out, seq_length))
    length = f" train.seq_length={seq_length}" if is_chat and seq_length else ""
    data = f"data=tokens {shlex.quote(f'data.path={out}')}{length}"
    yield f"next     meshmoe train {'objective=dpo ' if has_pairs else ''}{data}"


def _read_array(path: Location, dtype: DTypeLike) -> np.ndarray:
    with reading(path), requesting(path):
        return np.frombuffer(path.read_bytes(), dtype)


def _describe_images(manifest: Manifest, out: Location) -> Iterator[str]:
    """Yield the lines on the number and the sizes of any images, and on their settings."""
    if (settings := manifest.images) is None:
        return
    histogram = Counter[tuple[int, int]]()
    for shard in manifest.shards:
        if shard.images:
            index = _read_array(out / (shard.name + prepared.IMAGE_INDEX), IMAGE_RECORD)
            histogram.update(index[["rows", "columns"]].tolist())
    grids, counts = np.array(list(histogram)), np.array(list(histogram.values()))
    yield f"images   {describe_images(grids, settings, counts)}"
    yield (
        f"         patch size {settings.patch_size}, merge size {settings.merge_size}, "
        f"{settings.min_pixels:,} to {settings.max_pixels:,} pixels; "
        f"{human_bytes(sum(shard.image_bytes for shard in manifest.shards))} stored"
    )


def _packings(manifest: Manifest, out: Location, seq_length: int | None) -> list[Packing]:
    """Pack at `seq_length`, or at three common lengths up to the first that fits everything."""
    histogram, pairs = Counter[int](), manifest.kind == "preference"
    for shard in manifest.shards:
        offsets = _read_array(out / (shard.name + prepared.OFFSETS), prepared.OFFSET_TYPE)
        histogram.update(np.diff(offsets[:: 2 if pairs else 1]).tolist())
    too_short = [length for length in _COMMON_SEQ_LENGTHS if length < max(histogram)]
    lengths = [seq_length] if seq_length else _COMMON_SEQ_LENGTHS[: len(too_short) + 1][-3:]
    return [Packing(histogram, length, pairs=pairs) for length in lengths]
