"""Loads a data-parallel rank's micro-batches onto its device, one step ahead of training.

The loader is stateless: the caller says at which sample the global batch starts, and rank r reads
the r-th contiguous slice of it. So the global batch is the same for any number of ranks.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from meshmoe.models.attention.mixer import Documents
from meshmoe.models.kernels.loss import IGNORED_LABEL
from meshmoe.models.vision.images import mrope_positions
from meshmoe.trainer.data.images import ImageRef
from meshmoe.trainer.data.mixture import Mixture
from meshmoe.trainer.data.read_ahead import ReadAhead
from meshmoe.trainer.data.samples import Rows, Samples

T = TypeVar("T")


class Batch(NamedTuple):
    """One micro-batch, on the device."""

    tokens: Tensor  # [B, S]
    labels: Tensor  # [B, S]: the next token, or IGNORED_LABEL where there is no loss
    token_mask: Tensor  # [B, S]: true on tokens that are not padding
    samples: Tensor  # [B]: each sequence's position in the run, which keys its random numbers
    documents: Documents | None = None  # None: each sequence is one document
    images: Sequence[ImageRef] = ()  # on the host, and not decoded: another rank may encode them
    mrope_positions: Tensor | None = None  # [B, S, 3], if there are images


@dataclass(frozen=True)
class Loader:
    """Reads one data-parallel rank's slice of each global batch, split into micro-batches."""

    vocabulary: int  # its size, against which the ids are checked
    global_batch_size: int
    micro_batch_size: int
    rank: int  # in the data-parallel group
    ranks: int  # the size of that group
    device: torch.device
    separates_documents: bool = False
    merge_size: int = 1  # of the vision encoder

    def training(self, samples: Mixture | Samples, first: int, seed: int | None) -> list[Batch]:
        """Return the micro-batches of the step whose global batch starts at sample `first`."""
        positions = first + self._local_rows()
        rows = samples.draw(positions, seed, self.vocabulary)
        return self._micro_batches(rows, positions, samples.draw_images(positions, seed))

    def prefetch(self, samples: Mixture, first: int, seed: int | None) -> None:
        """Start to fetch what `training` reads from remote sources."""
        samples.prefetch(first + self._local_rows(), seed)

    def evaluation_batches(
        self, samples: Samples, batches: int | None
    ) -> Iterator[tuple[list[Batch], list[ImageRef]]]:
        """Yield `batches` global batches, or all samples for None.

        Each is this rank's micro-batches, and the images of all ranks. The samples are spread
        evenly over the set. The last batch is padded, so that every rank runs as many passes.
        """
        count = len(samples)
        if batches:
            count = min(count, batches * self.global_batch_size)

        def indices_at(first: int) -> np.ndarray:
            return np.minimum(first + self._local_rows(), count - 1) * len(samples) // count

        firsts = range(0, count, self.global_batch_size)
        ahead = ReadAhead(samples.tokens.cache, firsts, lambda n: samples.prefetch(indices_at(n)))
        for first in firsts:
            ahead.advance(first)
            positions, indices = first + self._local_rows(), indices_at(first)
            rows = samples.read(indices, self.vocabulary)
            is_padding = positions >= count
            rows.token_mask[is_padding] = rows.loss_mask[is_padding] = False
            rows.starts[is_padding, 1:] = False  # one document, so DPO finds no pair in it
            local = self._micro_batches(rows, positions, samples.images(indices[~is_padding]))
            everyone = np.arange(first, min(first + self.global_batch_size, count))
            yield local, samples.images(everyone * len(samples) // count)

    def _local_rows(self) -> np.ndarray:
        local_batch_size = self.global_batch_size // self.ranks
        return np.arange(self.rank * local_batch_size, (self.rank + 1) * local_batch_size)

    def _micro_batches(
        self, rows: Rows, positions: np.ndarray, images: list[ImageRef]
    ) -> list[Batch]:
        labels, size = (
            np.where(rows.loss_mask, rows.ids, IGNORED_LABEL)[:, 1:],
            self.micro_batch_size,
        )
        columns = (
            self.to_device(torch.from_numpy(array)).split(size)
            for array in (rows.ids[:, :-1], labels, rows.token_mask[:, :-1], positions)
        )
        starts = torch.from_numpy(rows.starts[:, :-1]).split(size)
        by_micro_batch: list[list[ImageRef]] = [[] for _ in starts]
        for image in images:
            by_micro_batch[image.row // size].append(image._replace(row=image.row % size))
        packed = map(self._documents_and_images, starts, by_micro_batch)
        return [Batch(*fields, *rest) for *fields, rest in zip(*columns, packed, strict=True)]

    def _documents_and_images(
        self, starts: Tensor, images: list[ImageRef]
    ) -> tuple[Documents | None, list[ImageRef], Tensor | None]:
        if not self.separates_documents:  # only conversations have images, and they are separated
            return None, [], None
        documents, mrope = Documents(starts), None
        if images:
            mrope = self.to_device(mrope_positions(documents.positions, images, self.merge_size))
        documents.positions = self.to_device(documents.positions)
        documents.offsets = self.to_device(documents.offsets)
        return documents, images, mrope

    def to_device(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cuda":  # a copy from pageable memory may block the host
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)


def prefetch(
    read: Callable[[int], T],
    steps: range,
    device: torch.device,
    check: Callable[[int], None],
    depth: int = 1,
) -> Generator[tuple[T, list[Future]], None, None]:
    """Yield `read(step)` for each step, while a thread runs `check(step)` and `depth` more reads.

    Each result comes with the futures of that background work, in that order. An error in a read is
    raised only when its step is reached, so the steps before it still run.
    """
    with ThreadPoolExecutor(1, "prefetch", _set_device, (device,)) as pool:
        upcoming = deque(pool.submit(read, step) for step in steps[:depth])
        for step in steps:
            batches = upcoming.popleft().result()
            checking = pool.submit(check, step)
            if step + depth in steps:
                upcoming.append(pool.submit(read, step + depth))
            yield batches, [checking, *upcoming]


def _set_device(device: torch.device) -> None:
    # A new thread starts on GPU 0, and pinning memory would create a context there.
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
