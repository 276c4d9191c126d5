"""Encodes batches on several processes, and hands the results back in order."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from meshmoe.trainer.data.prepare.batches import Batch
from meshmoe.trainer.data.prepare.encode import Encoded, Encoder
from meshmoe.trainer.data.prepare.options import Options
from meshmoe.trainer.errors import UserError

T = TypeVar("T")

_AHEAD = 3  # batches a worker, which is all that is ever in memory
_TOKENS_ALONE = 30_000
_encoder: Encoder


def _start(files: dict[str, bytes], options: Options) -> None:
    global _encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_leave_with_the_parent, daemon=True).start()
    _encoder = Encoder(files, options)


def _leave_with_the_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)


def _encode(batch: Batch) -> Encoded:
    return _encoder(batch)


def _submit(pool: ProcessPoolExecutor, batch: Batch) -> Future[Encoded]:
    """A worker that this starts inherits the mask, so Ctrl-C cannot break into its imports."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return pool.submit(_encode, batch)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def encode_in_order(
    encoder: Encoder, tagged: Iterator[tuple[T, Batch]], workers: int
) -> Generator[tuple[T, Batch, Encoded], None, None]:
    """The first batches are done here: a small input needs no workers, and a mistake shows soon."""
    done = 0
    for tag, batch in tagged:
        yield tag, batch, (encoded := encoder(batch))
        if (done := done + len(encoded.ids)) > _TOKENS_ALONE and workers > 1:
            break
    else:
        return
    setting = dict(encoder.tokenizer.files), encoder.options
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start, setting)
    pending: deque[tuple[T, Batch, Future[Encoded]]] = deque()

    def finished(but: int) -> Iterator[tuple[T, Batch, Encoded]]:
        while len(pending) > but:
            tag, batch, future = pending.popleft()
            yield tag, batch, future.result()

    try:
        while True:
            try:
                tag, batch = next(tagged)
            except (StopIteration, UserError) as error:  # what is before a fault still counts
                yield from finished(0)
                if isinstance(error, UserError):
                    raise
                return
            pending.append((tag, batch, _submit(pool, batch)))
            yield from finished(_AHEAD * workers)
    except BrokenProcessPool:
        raise UserError(
            "A worker was killed, perhaps for want of memory. Run this again to go on, with fewer "
            "--workers or a smaller --max-document-size."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
