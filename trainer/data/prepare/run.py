"""From the input files to a whole corpus."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from meshmoe.trainer.data.prepare.batches import Batch, read_batches
from meshmoe.trainer.data.prepare.encode import BAD, EMPTY, Encoded, Encoder
from meshmoe.trainer.data.prepare.inputs import reading
from meshmoe.trainer.data.prepare.options import Options
from meshmoe.trainer.data.prepare.output import Place, Recipe, Writer, already_prepared
from meshmoe.trainer.data.prepare.workers import encode_in_order
from meshmoe.trainer.data.prepared import Kind, Manifest, TokenizerRecord
from meshmoe.trainer.display import human
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.metrics.folder import locked, writing_to

_MOST_FAULTS_SHOWN = 10
_SECONDS_BETWEEN_LINES = 30


def batches_from(
    files: Sequence[Path], options: Options, place: Place = (0, 0)
) -> Iterator[tuple[Place, Batch]]:
    """What is before `place` in its file is read again, but not tokenised."""
    for number in range(place[0], len(files)):
        batches = enumerate(read_batches(files[number], options), 1)
        for count, batch in itertools.islice(batches, place[1] * (number == place[0]), None):
            yield (number, count), batch


def require_good_rows(encoded: Encoded, options: Options) -> None:
    if encoded.faults and not options.skip_bad:
        raise UserError(f"{encoded.faults[0]}\nMend it, or add --skip-bad to pass over such rows.")


def prepare(files: Sequence[Path], encoder: Encoder, out: Path, workers: int) -> Manifest:
    options, tokenizer = encoder.options, encoder.tokenizer
    with reading(files[0]):
        recipe = Recipe(files, options, tokenizer.files)
    with writing_to(out), contextlib.ExitStack() as stack:
        if not already_prepared(out, recipe):
            out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(out, "--out", "a command"))
        if manifest := already_prepared(out, recipe):  # another command may have held the lock
            print(f"{out} is already prepared from these files.")
            return manifest
        writer = Writer(out, recipe, encoder.dtype, options.shard_tokens)
        stack.callback(writer.close)
        if writer.done:
            print(f"resumes  after {len(writer.done)} whole shards", flush=True)
        _fill(writer, files, encoder, workers)
        if not writer.counts["documents"]:
            skipped = f"{writer.counts[EMPTY]:,} rows are empty and {writer.counts[BAD]:,} are bad"
            raise UserError(
                f"There is no document in {files[0]}{' ...' * (len(files) > 1)}: {skipped}."
            )
        end = encoder.end_token if writer.kind == "text" else None
        record = TokenizerRecord(options.tokenizer, tokenizer.fingerprint, tokenizer.size, end)
        return writer.finish(record, tokenizer.files)


def _fill(writer: Writer, files: Sequence[Path], encoder: Encoder, workers: int) -> None:
    options, told = encoder.options, set()
    before = [0, *itertools.accumulate(file.stat().st_size for file in files)]
    results = encode_in_order(encoder, batches_from(files, options, writer.place), workers)
    with _progress(before[-1]) as advance, contextlib.closing(results):
        for place, batch, encoded in results:
            require_good_rows(encoded, options)
            for fault in encoded.faults[: max(0, _MOST_FAULTS_SHOWN - writer.counts[BAD])]:
                print(f"warning: skipped: {fault}", file=sys.stderr)
            if len(encoded.lengths):
                writer.kind = _settle_kind(writer.kind, batch, options)
            if batch.fields.names and batch.fields.names not in told:
                told.add(batch.fields.names)
                print(
                    f"reads    {' and '.join(batch.fields.names)}, as in {batch.path}", flush=True
                )
            writer.add(encoded, place)
            advance(before[place[0]] + batch.bytes_read, writer.counts["tokens"])


def _settle_kind(so_far: Kind | None, batch: Batch, options: Options) -> Kind:
    kind: Kind = "chat" if batch.fields.chat else "text"
    what = "conversations" if batch.fields.chat else "plain text"
    if so_far not in (None, kind):
        raise UserError(
            f"{batch.path} holds {what}, and the files before it do not. Prepare each kind apart, "
            "and train on both with data=mixture."
        )
    if options.end_token if batch.fields.chat else options.chat_template:
        flag = "--end-token" if batch.fields.chat else "--chat-template"
        raise UserError(f"{flag} would do nothing: {batch.path} holds {what}.")
    return kind


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and a line now and then anywhere else."""
    from rich import progress
    from rich.console import Console

    console, due = Console(stderr=True), time.monotonic() + _SECONDS_BETWEEN_LINES
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    rest = progress.TimeRemainingColumn(), "{task.description}"
    quiet = not console.is_interactive
    with progress.Progress(*columns, *rest, console=console, transient=True, disable=quiet) as bar:
        task = bar.add_task("", total=total)

        def advance(done: int, tokens: int) -> None:
            nonlocal due
            bar.update(task, completed=done, description=f"{human(tokens)} tokens")
            if quiet and time.monotonic() > due:
                due = time.monotonic() + _SECONDS_BETWEEN_LINES
                print(f"{done / total:.0%} read, {human(tokens)} tokens", file=sys.stderr)

        yield advance
