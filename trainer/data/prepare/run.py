"""Runs `meshmoe prepare`: reads the input files, tokenises their rows and writes the corpus."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from meshmoe.trainer.data.prepare.batches import Batch, read_batches
from meshmoe.trainer.data.prepare.encode import (
    BAD,
    EMPTY,
    IMAGES,
    Encoded,
    Encoder,
    encode_in_order,
)
from meshmoe.trainer.data.prepare.image_fields import NO_IMAGE_FIELD
from meshmoe.trainer.data.prepare.inputs import reading
from meshmoe.trainer.data.prepare.options import IMAGE_SIZES, Options
from meshmoe.trainer.data.prepare.output import Cursor, Recipe, Writer, already_prepared
from meshmoe.trainer.data.prepared import Kind, Manifest, TokenizerRecord
from meshmoe.trainer.data.processor import PREPROCESSOR, preprocessor_file
from meshmoe.trainer.display import human
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import lock_folder, writing_to

logger = logging.getLogger(__name__)

_MAX_SHOWN_ERRORS = 10
_SECONDS_BETWEEN_LINES = 30


def prepare(files: Sequence[Path], encoder: Encoder, out: Path, workers: int) -> Manifest:
    """Write the corpus to `out`, resuming an earlier attempt, and return its manifest.

    If `out` already holds the finished corpus, nothing is written.
    """
    options, tokenizer = encoder.options, encoder.tokenizer
    with reading(files[0]):
        recipe = Recipe(files, encoder)
    with writing_to(out), contextlib.ExitStack() as stack:
        if not already_prepared(out, recipe):
            out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_folder(out, "--out", "a command"))
        # Check again, because another command may have finished while this one waited for the lock.
        if manifest := already_prepared(out, recipe):
            logger.info("%s is already prepared from these files.", out)
            if manifest.images:
                logger.info(
                    "note     it has copies of the images. If those changed, use a new --out"
                )
            return manifest
        writer = Writer(out, recipe, encoder.dtype, options.shard_tokens)
        stack.callback(writer.close)
        if writer.finished:
            logger.info("resumes  after %d complete shards", len(writer.finished))
        _write_documents(writer, files, encoder, workers)
        if not writer.counts["documents"]:
            skipped = f"{writer.counts[EMPTY]:,} rows are empty and {writer.counts[BAD]:,} are bad"
            raise UserError(f"There is no document in {name_inputs(files)}: {skipped}.")
        end = encoder.end_token if writer.kind == "text" else None
        record = TokenizerRecord(options.tokenizer, tokenizer.fingerprint, tokenizer.size, end)
        if not writer.counts[IMAGES]:
            _note_unused_image_flags(options)
            return writer.finish(record, tokenizer.files, None)
        images = encoder.image_settings
        processor = {PREPROCESSOR: preprocessor_file(images, encoder.processor_files)}
        return writer.finish(record, {**tokenizer.files, **processor}, images)


def _note_unused_image_flags(options: Options) -> None:
    for key in ("image_field", *IMAGE_SIZES):
        if (value := getattr(options, key)) not in (None, NO_IMAGE_FIELD):
            flag = f"--{key.replace('_', '-')} {value}"
            logger.warning("note     %s does nothing here: no row has an image", flag)


def batches_from(
    files: Sequence[Path], options: Options, start: Cursor = (0, 0)
) -> Iterator[tuple[Cursor, Batch]]:
    """Yield the batches after `start`, each with the cursor that follows it.

    A compressed file cannot seek, so the earlier batches of the first file are read and dropped.
    """
    first_file, batches_done = start
    for index in range(first_file, len(files)):
        for count, batch in enumerate(read_batches(files[index], options), 1):
            if index > first_file or count > batches_done:
                yield (index, count), batch


def require_good_rows(encoded: Encoded, options: Options) -> None:
    """Raise the first bad row's error, unless `--skip-bad` is set."""
    if encoded.errors and not options.skip_bad:
        raise UserError(f"{encoded.errors[0]}\nFix it, or add --skip-bad to skip such rows.")


def name_inputs(files: Sequence[Path]) -> str:
    """Name the input files in a message, by the first of them."""
    return f"{files[0]} ..." if len(files) > 1 else str(files[0])


def _write_documents(writer: Writer, files: Sequence[Path], encoder: Encoder, workers: int) -> None:
    options, announced_fields = encoder.options, set()
    file_offsets = [0, *itertools.accumulate(file.stat().st_size for file in files)]
    results = encode_in_order(encoder, batches_from(files, options, writer.cursor), workers)
    with _progress(file_offsets[-1]) as advance, contextlib.closing(results):
        for cursor, batch, encoded in results:
            require_good_rows(encoded, options)
            for error in encoded.errors[: max(0, _MAX_SHOWN_ERRORS - writer.counts[BAD])]:
                logger.warning("skipped: %s", error)
            if len(encoded.lengths):
                writer.kind = _corpus_kind(writer.kind, batch, options)
            names = batch.fields.names
            if names and names not in announced_fields:
                announced_fields.add(names)
                logger.info("reads    %s, as in %s", " and ".join(names), batch.path)
            writer.add(encoded, cursor)
            advance(file_offsets[cursor[0]] + batch.bytes_read, writer.counts["tokens"])


def _corpus_kind(so_far: Kind | None, batch: Batch, options: Options) -> Kind:
    """Return the batch's kind, and refuse it if earlier batches or the flags call for the other."""
    kind: Kind = "chat" if batch.fields.chat else "text"
    if batch.fields.is_preference:
        kind = "preference"
    content = {"text": "plain text", "chat": "conversations", "preference": "preference rows"}[kind]
    if so_far not in (None, kind):
        raise UserError(
            f"{batch.path} holds {content}, and the files before it do not. Prepare each kind "
            "separately. data=mixture trains on text and conversations together."
        )
    if kind != "text" and options.end_token:
        raise UserError(f"--end-token would do nothing: {batch.path} holds {content}.")
    if kind == "text" and options.chat_template:
        raise UserError(f"--chat-template would do nothing: {batch.path} holds {content}.")
    return kind


@contextlib.contextmanager
def _progress(total_bytes: int) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that reports progress: as a bar on a terminal, else as occasional lines."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    has_bar = console.is_interactive
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        "{task.description}",
    )
    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
    with progress.Progress(*columns, console=console, transient=True, disable=not has_bar) as bar:
        task = bar.add_task("", total=total_bytes)

        def advance(bytes_read: int, tokens: int) -> None:
            nonlocal next_line
            bar.update(task, completed=bytes_read, description=f"{human(tokens)} tokens")
            if not has_bar and time.monotonic() > next_line:
                next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
                logger.info("%.0f%% read, %s tokens", 100 * bytes_read / total_bytes, human(tokens))

        yield advance
