"""Tokenises batches of rows, in worker processes, and returns the results in order.

`Encoder` turns one batch into arrays. `encode_in_order` runs it in a process pool with a bounded
number of batches in flight, so memory does not grow with the input.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from meshmoe.launch.slurm.queue import TIME_LIMIT_SIGNAL
from meshmoe.trainer.data.pixels import ImageSettings
from meshmoe.trainer.data.prepare.batches import Batch
from meshmoe.trainer.data.prepare.conversations import (
    Conversation,
    read_conversation,
    read_preference,
)
from meshmoe.trainer.data.prepare.fields import (
    field_values,
    has_false_label,
    parse_json,
    text_size,
    unread_prose,
)
from meshmoe.trainer.data.prepare.image_files import CheckedImage, ImageChecker
from meshmoe.trainer.data.prepare.options import IMAGE_SIZES, BadRow, Options, too_large
from meshmoe.trainer.data.prepared import ID_TYPES
from meshmoe.trainer.data.processor import image_token, read_image_settings
from meshmoe.trainer.data.tokenizer import BYTES, Tokenizer
from meshmoe.trainer.errors import UserError

if TYPE_CHECKING:
    from meshmoe.trainer.data.prepare.chat import ChatEncoder

T = TypeVar("T")

EMPTY, BAD, TIED, IMAGES = "empty", "bad", "tied", "images"  # keys of the manifest's `counts`

_BATCHES_PER_WORKER = 3  # in flight
_TOKENS_BEFORE_WORKERS, _IMAGES_BEFORE_WORKERS = 30_000, 500


@dataclass
class Encoded:
    """The tokens of one batch."""

    ids: np.ndarray  # of all its documents, concatenated
    lengths: np.ndarray  # of each document
    loss_mask: np.ndarray | None  # for conversations
    counts: Counter[str]
    errors: list[str]  # a message for each bad row
    stop_tokens: set[int]  # the ids that end the labelled turns
    images: list[tuple[int, CheckedImage]]  # each after the offset of its first token in `ids`


class Encoder:
    """Tokenises batches of text or of conversations."""

    def __init__(
        self,
        files: dict[str, bytes],
        options: Options,
        processor_files: dict[str, bytes] | None = None,
    ) -> None:
        """`files` are the tokenizer's, and `processor_files` those of its image processor."""
        self.options, self.processor_files = options, processor_files or {}
        self.tokenizer = Tokenizer(files, options.tokenizer, "--tokenizer")
        self.dtype = "uint16" if self.tokenizer.size <= 1 << 16 else "uint32"

    @functools.cached_property
    def end_token(self) -> int:
        """The id that ends each document of text."""
        name, text = self.options.tokenizer, self.options.end_token
        token_id = self.tokenizer.end_token if text is None else self.tokenizer.id_of(text)
        if token_id is not None:
            return token_id
        if text is None:
            raise UserError(f"{name} names no end-of-text token. Give one with --end-token TEXT.")
        raise UserError(f"--end-token: {name} has no token '{text}'.")

    @functools.cached_property
    def image_settings(self) -> ImageSettings:
        """How images become tokens. A tokenizer or a template that has no way to is refused."""
        name, token = self.options.tokenizer, image_token(self.tokenizer)
        if token not in self.tokenizer.special_ids:
            raise UserError(
                f"These rows have images, and the tokenizer {name} has no special token {token}. "
                "Use a vision model's, or to train from scratch, add --add-image-tokens. If their "
                "field holds something else, add --image-field none."
            )
        self._chat.require_image_template()
        sizes = {key: getattr(self.options, key) for key in IMAGE_SIZES}
        token_id = self.tokenizer.special_ids[token]
        return read_image_settings(self.processor_files, name, token_id, **sizes)

    @functools.cached_property
    def _chat(self) -> "ChatEncoder":
        from meshmoe.trainer.data.prepare.chat import ChatEncoder  # text needs no Jinja

        return ChatEncoder(self.tokenizer, self.options)

    def __call__(self, batch: Batch) -> Encoded:
        """Tokenise a batch. Without `--skip-bad`, stop at the first bad row."""
        counts = Counter[str]()
        documents, errors = self._read_batch(batch, counts)
        loss_mask, stop_tokens = None, set[int]()
        if batch.fields.chat:
            segments: list[tuple[Sequence[int], ...]] = [(chat.ids,) for chat in documents]
            loss_mask = np.concatenate([np.zeros(0, bool), *(chat.loss_mask for chat in documents)])
            stop_tokens.update(*(chat.stop_tokens for chat in documents))
            counts["labelled"] = int(loss_mask.sum())
        else:
            segments = self._tokenise_texts(documents)
        lengths = np.array([sum(map(len, document)) for document in segments], np.int64)
        flat = itertools.chain.from_iterable(itertools.chain.from_iterable(segments))
        ids = np.fromiter(flat, ID_TYPES[self.dtype], lengths.sum())
        counts.update(documents=len(lengths), tokens=len(ids))
        images = []
        if batch.fields.chat:
            for chat, offset in zip(documents, (lengths.cumsum() - lengths).tolist(), strict=True):
                images += [(offset + start, image) for start, image in chat.images]
        counts[IMAGES] = len(images)
        return Encoded(ids, lengths, loss_mask, counts, errors, stop_tokens, images)

    def _read_batch(self, batch: Batch, counts: Counter[str]) -> tuple[list[Any], list[str]]:
        """Return the documents of the good rows, and a message for each bad one."""
        documents, errors = [], []
        checker = ImageChecker(batch.path.parent, lambda: self.image_settings)
        for number, row in batch.rows:
            try:
                documents += self._read_row(batch, number, row, counts, checker)
                continue
            except BadRow as error:
                problem = str(error)
            except RecursionError:
                problem = "is nested too deeply"
            except UnicodeEncodeError as error:
                if not (batch.is_json or batch.fields.names):  # plain text: find the exact line
                    number += error.object.count("\n", 0, error.start)
                problem = "is not UTF-8 text. Save the file as UTF-8"
            counts[BAD] += 1
            errors.append(f"{batch.path}, {batch.locate(number)} {problem}.")
            if not self.options.skip_bad:
                break
        return documents, errors

    def _read_row(
        self,
        batch: Batch,
        number: int,
        row: Any,
        counts: Counter[str],
        checker: ImageChecker,
    ) -> list[Any]:
        """Return a row's documents: its text, or its conversation as `EncodedChat`s."""
        if isinstance(row, BadRow):
            raise row
        if batch.is_json:
            row = parse_json(row, chat=batch.fields.chat)
        values = field_values(row, batch.fields)
        # Only Parquet counts rows. The other readers have checked the size already.
        if batch.unit == "row" and text_size(values) > self.options.max_document_size:
            raise too_large(self.options)
        if batch.fields.guessed:
            _require_safe_guess(batch, number, row)
        if all(map(_is_empty, values)):
            counts[EMPTY] += 1
            return []
        if batch.fields.is_preference:
            return self._encode_pair(read_preference(row, batch.fields), counts, checker)
        if batch.fields.chat:
            return self._chat.encode(read_conversation(row, batch.fields), counts, checker)
        value = values[0]
        if type(value) is int or isinstance(value, str):
            text = str(value)
            text.encode()  # raises for a lone surrogate, which stands for a byte that is not UTF-8
            return [text]
        kind = {"list": "a list", "dict": "an object"}.get(type(value).__name__, repr(value))
        raise BadRow(f"has {kind} where its text should be")

    def _encode_pair(
        self,
        pair: tuple[Conversation, Conversation] | None,
        counts: Counter[str],
        checker: ImageChecker,
    ) -> list[Any]:
        """Return the chosen and the rejected conversation, or nothing if they are the same."""
        if pair is None:
            counts.update([EMPTY, TIED])
            return []
        documents = [chat for side in pair for chat in self._chat.encode(side, counts, checker)]
        if len(documents) != len(pair):
            raise BadRow("has an answer of several turns, which the chat template writes apart")
        return documents

    def _tokenise_texts(self, texts: list[str]) -> list[tuple[Sequence[int], ...]]:
        """Return each document's ids in segments, which spares a copy of each list."""
        prefix, end = self.tokenizer.prefix_ids(), [self.end_token]
        if self.options.tokenizer == BYTES:
            return [(text.encode(), end) for text in texts]
        return [(prefix, ids, end) for ids in self.tokenizer.encode_texts(texts)]


def _is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [])


def _require_safe_guess(batch: Batch, number: int, row: Any) -> None:
    """Refuse a row which shows that the fields guessed from the first rows are not all there is."""
    names = ",".join(batch.fields.names)
    if batch.fields.is_preference:  # such rows often have a judge's remarks, and other answers
        return
    if batch.fields.chat and has_false_label(row):
        raise UserError(
            f"{batch.path} holds preference rows: the 'label' of {batch.locate(number)} marks "
            "its answer as bad, and DPO needs pairs. Take such rows out. If it means something "
            f"else, add --field {names}."
        )
    if unread := unread_prose(row, batch.fields):
        raise UserError(
            f"{batch.path}, {batch.locate(number)} has prose in '{unread}', and only {names} "
            f"would be read. To read just that, add --field {names}. For a prompt and its "
            "answer, add --field NAME,NAME."
        )


def encode_in_order(
    encoder: Encoder, tagged: Iterator[tuple[T, Batch]], workers: int
) -> Generator[tuple[T, Batch, Encoded], None, None]:
    """Encode each batch, and yield it with its tag and its result, in the order given.

    The first batches are encoded in this process, so that a small input starts no workers and a
    wrong option is reported at once.
    """
    counts = Counter[str]()
    for tag, batch in tagged:
        encoded = encoder(batch)
        yield tag, batch, encoded
        counts += encoded.counts
        is_large = (
            counts["tokens"] > _TOKENS_BEFORE_WORKERS or counts[IMAGES] > _IMAGES_BEFORE_WORKERS
        )
        if is_large and workers > 1:
            yield from _encode_in_pool(encoder, tagged, workers)
            return


def _encode_in_pool(
    encoder: Encoder, tagged: Iterator[tuple[T, Batch]], workers: int
) -> Iterator[tuple[T, Batch, Encoded]]:
    arguments = dict(encoder.tokenizer.files), encoder.options, encoder.processor_files
    context = multiprocessing.get_context("spawn")
    with _spawning():  # this starts the resource tracker
        pool = ProcessPoolExecutor(workers, context, _start_worker, arguments)
    pending: deque[tuple[T, Batch, Future[Encoded]]] = deque()

    def drain(keep: int) -> Iterator[tuple[T, Batch, Encoded]]:
        while len(pending) > keep:
            tag, batch, future = pending.popleft()
            yield tag, batch, future.result()

    try:
        while True:
            try:
                tag, batch = next(tagged)
            except StopIteration:
                break
            except UserError:  # the batches before an unreadable file are still written
                yield from drain(0)
                raise
            with _spawning():
                pending.append((tag, batch, pool.submit(_encode_in_worker, batch)))
            yield from drain(_BATCHES_PER_WORKER * workers)
        yield from drain(0)
    except BrokenProcessPool:
        raise UserError(
            "A worker was killed, perhaps for lack of memory. Run this again to resume, with fewer "
            "--workers or a smaller --max-document-size."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _spawning() -> Iterator[None]:
    """Block Ctrl-C and SLURM's time-limit signal, for the processes that inherit the mask."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, TIME_LIMIT_SIGNAL])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


_worker_encoder: Encoder


def _start_worker(*arguments: Any) -> None:
    global _worker_encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _worker_encoder = Encoder(*arguments)


def _exit_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)


def _encode_in_worker(batch: Batch) -> Encoded:
    return _worker_encoder(batch)
