"""Makes a corpus of the finished parts. It reads their records, and no shard."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from meshmoe.trainer import hub
from meshmoe.trainer.data import prepared
from meshmoe.trainer.data.prepare.encode import BAD, EMPTY, IMAGES
from meshmoe.trainer.data.prepare.inputs import InputFile
from meshmoe.trainer.data.prepare.progress import Milestone, Progress, part_of_file
from meshmoe.trainer.data.prepare.recipe import Recipe
from meshmoe.trainer.data.prepared import Kind, Manifest, TokenizerRecord
from meshmoe.trainer.data.processor import PREPROCESSOR, preprocessor_file
from meshmoe.trainer.errors import UserError

CONTENTS = {"text": "plain text", "chat": "conversations", "preference": "preference rows"}

_CRC_POLYNOMIAL, _CRC_ONE = 0xEDB88320, 1 << 31  # zlib's bit order: x^0 is the highest bit


def assemble(progress: Progress, records: Sequence[list[Milestone]]) -> Manifest:
    """Write the tokenizer's files and then the manifest, given the complete record of each part."""
    folder, recipe, encoder = progress.folder, progress.recipe, progress.recipe.encoder
    counts = sum((Counter(record[-1].counts) for record in records), Counter[str]())
    if not counts["documents"]:
        progress.clean_up()
        skipped = f"{counts[EMPTY]:,} rows are empty and {counts[BAD]:,} are bad"
        raise UserError(f"There is no document in {name_inputs(recipe.files)}: {skipped}.")
    manifest = _manifest(recipe, records, counts)
    files = dict(encoder.tokenizer.files)
    if manifest.images:
        files[PREPROCESSOR] = preprocessor_file(manifest.images, encoder.processor_files)

    def is_left_over(name: str) -> bool:
        if part_of_file(name) is not None:
            return name not in shard_files
        return name in (*hub.TOKENIZER_FILES, *hub.PROCESSOR_FILES) and name not in files

    shard_files = {
        shard.name + suffix
        for shard in manifest.shards
        for suffix in prepared.file_sizes(shard, manifest.kind, manifest.dtype, manifest.format)
    }
    folder.remove(list(filter(is_left_over, folder.sizes())))
    for name, content in files.items():
        folder.write(name, content)
    text = manifest.to_json()
    if recipe.dataset is not None:
        text = json.dumps(json.loads(text) | {"dataset": asdict(recipe.dataset)}, indent=1) + "\n"
    folder.write(prepared.MANIFEST, text.encode())
    return manifest


def _manifest(recipe: Recipe, records: Sequence[list[Milestone]], counts: Counter[str]) -> Manifest:
    encoder, tokenizer = recipe.encoder, recipe.encoder.tokenizer
    kind: Kind | None = None
    crc32, stop_tokens = 0, set[int]()
    for part, (*_, last) in zip(recipe.parts, records, strict=True):
        if last.kind is not None:
            kind = require_same_kind(kind, last.kind, name_inputs([f for f, _ in part.inputs]))
        size = last.counts.get("tokens", 0) * np.dtype(encoder.dtype).itemsize
        crc32 = crc32_combine(crc32, last.crc32, size)
        stop_tokens.update(last.stop_tokens)
    assert kind is not None
    images = encoder.image_settings if counts[IMAGES] else None
    version = prepared.PAIRS_FORMAT if kind == "preference" else prepared.CHECKSUMS_FORMAT
    end = encoder.end_token if kind == "text" else None
    return Manifest(
        prepared.FORMAT if images else version,
        kind,
        encoder.dtype,  # type: ignore[arg-type]
        TokenizerRecord(encoder.options.tokenizer, tokenizer.fingerprint, tokenizer.size, end),
        shards=[entry.shard for record in records for entry in record if entry.shard],
        counts=dict(sorted(counts.items())),
        recipe=recipe.corpus_digest(counts),
        crc32=crc32,
        stop_tokens=None if kind == "text" else sorted(stop_tokens),
        images=images,
    )


def require_same_kind(so_far: Kind | None, kind: Kind, source: object) -> Kind:
    """Return the kind of rows in `source`, and refuse it if the earlier rows are of another."""
    if so_far not in (None, kind):
        raise UserError(
            f"{source} holds {CONTENTS[kind]}, and the files before it do not. Prepare each kind "
            "separately. data=mixture trains on text and conversations together."
        )
    return kind


def name_inputs(files: Sequence[InputFile]) -> str:
    """Name the input files in a message, by the first of them."""
    return f"{files[0].path} ..." if len(files) > 1 else str(files[0].path)


def crc32_combine(first: int, second: int, second_size: int) -> int:
    """Return the CRC-32 of two byte strings in a row, as zlib's function that Python lacks does.

    That is first * x^(8 * second_size) + second, modulo the CRC's polynomial.
    """
    power = _CRC_ONE >> 8
    while second_size:
        if second_size & 1:
            first = _multiply(first, power)
        power, second_size = _multiply(power, power), second_size >> 1
    return first ^ second


def _multiply(a: int, b: int) -> int:
    result = 0
    for degree in range(32):
        if a & (_CRC_ONE >> degree):
            result ^= b
        b = (b >> 1) ^ _CRC_POLYNOMIAL if b & 1 else b >> 1
    return result
