"""Reads and tokenises some parts in one pass, and hands their batches to the writers."""

import contextlib
import itertools
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence

from meshmoe.trainer.data.prepare.assemble import CONTENTS, require_same_kind
from meshmoe.trainer.data.prepare.batches import Batch, LineCounts, read_batches, stream_batches
from meshmoe.trainer.data.prepare.encode import BAD, Encoded, Encoder, encode_in_order
from meshmoe.trainer.data.prepare.options import Options
from meshmoe.trainer.data.prepare.output import Writer
from meshmoe.trainer.data.prepare.parts import Part
from meshmoe.trainer.data.prepare.progress import Cursor
from meshmoe.trainer.data.prepared import Kind
from meshmoe.trainer.display import human
from meshmoe.trainer.errors import UserError

logger = logging.getLogger(__name__)

_MAX_SHOWN_ERRORS = 10
_SECONDS_BETWEEN_LINES = 30


def part_batches(
    part: Part, options: Options, line_counts: LineCounts, start: Cursor = (0, 0)
) -> Iterator[tuple[Cursor, Batch]]:
    """Yield a part's batches after `start`, each with the cursor that follows it.

    A compressed file cannot seek, so the earlier batches of the first input are read and dropped.
    """
    first, batches_done = start
    for position, (file, portion) in enumerate(part.inputs[first:], first):
        if file.stream is None:
            batches = read_batches(file.path, options, portion, line_counts)
        else:
            batches = stream_batches(file.path, options, portion, file.stream)
        for count, batch in enumerate(batches, 1):
            if position > first or count > batches_done:
                yield (position, count), batch


def require_good_rows(encoded: Encoded, options: Options) -> None:
    """Raise the first bad row's error, unless `--skip-bad` is set."""
    if encoded.errors and not options.skip_bad:
        raise UserError(f"{encoded.errors[0]}\nFix it, or add --skip-bad to skip such rows.")


def write_documents(writers: Sequence[Writer], encoder: Encoder, workers: int) -> None:
    """Complete the writers' parts, in order. One pool of workers serves them all."""
    options, line_counts = encoder.options, LineCounts()
    inputs = [(writer, *entry) for writer in writers for entry in enumerate(writer.part.inputs)]
    *offsets, total_bytes = itertools.accumulate((one.size for *_, (_, one) in inputs), initial=0)
    offset_of = {entry[:2]: offset for entry, offset in zip(inputs, offsets, strict=True)}
    batches = (
        ((writer, cursor), batch)
        for writer in writers
        for cursor, batch in part_batches(writer.part, options, line_counts, writer.cursor)
    )
    unfinished, counts, announced_fields = deque(writers), Counter[str](), set()
    kind = next((writer.kind for writer in writers if writer.kind), None)
    with contextlib.ExitStack() as stack:
        for writer in writers:
            stack.callback(writer.close)
        results = encode_in_order(encoder, batches, workers)
        stack.callback(results.close)
        advance = stack.enter_context(_progress_bar(total_bytes))
        for (writer, cursor), batch, encoded in results:
            while unfinished[0] is not writer:
                unfinished.popleft().finish()
            require_good_rows(encoded, options)
            for error in encoded.errors[: max(0, _MAX_SHOWN_ERRORS - counts[BAD])]:
                logger.warning("skipped: %s", error)
            if len(encoded.lengths):
                writer.kind = kind = corpus_kind(kind, batch, options)
            names = batch.fields.names
            if names and names not in announced_fields:
                announced_fields.add(names)
                logger.info("reads    %s, as in %s", " and ".join(names), batch.path)
            writer.add(encoded, cursor)
            counts += encoded.counts
            advance(offset_of[writer, cursor[0]] + batch.bytes_read, counts["tokens"])
        for writer in unfinished:
            writer.finish()


def corpus_kind(so_far: Kind | None, batch: Batch, options: Options) -> Kind:
    """Return the batch's kind, and refuse it if earlier batches or the flags call for the other."""
    kind: Kind = "chat" if batch.fields.chat else "text"
    if batch.fields.is_preference:
        kind = "preference"
    require_same_kind(so_far, kind, batch.path)
    if kind != "text" and options.end_token:
        raise UserError(f"--end-token would do nothing: {batch.path} holds {CONTENTS[kind]}.")
    if kind == "text" and options.chat_template:
        raise UserError(f"--chat-template would do nothing: {batch.path} holds {CONTENTS[kind]}.")
    return kind


@contextlib.contextmanager
def _progress_bar(total_bytes: int) -> Iterator[Callable[[int, int], None]]:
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
                logger.info(
                    "%.0f%% read, %s tokens", 100 * bytes_read / max(1, total_bytes), human(tokens)
                )

        yield advance
