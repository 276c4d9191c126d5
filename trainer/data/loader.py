"""Loads a data-parallel rank's micro-batches onto its device, one step ahead of training.

The loader is stateless: the caller says at which sample the global batch starts, and rank r reads
the r-th contiguous slice of it. So the global batch is the same for any number of ranks.
"""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from meshmoe.models.attention.mixer import Documents
from meshmoe.models.kernels.loss import IGNORED_LABEL
from meshmoe.trainer.data.mixture import Mixture
from meshmoe.trainer.data.samples import Rows, Samples

T = TypeVar("T")


class Batch(NamedTuple):
    """One micro-batch, on the device."""

    tokens: Tensor  # [B, S]
    labels: Tensor  # [B, S]: the next token, or IGNORED_LABEL where there is no loss
    token_mask: Tensor  # [B, S]: true on tokens that are not padding
    samples: Tensor  # [B]: each sequence's position in the run, which keys its random numbers
    documents: Documents | None = None  # None: each sequence is one document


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

    def training(self, samples: Mixture | Samples, first: int, seed: int | None) -> list[Batch]:
        """Return the micro-batches of the step whose global batch starts at sample `first`."""
        positions = first + self._local_rows()
        return self._micro_batches(samples.draw(positions, seed, self.vocabulary), positions)

    def evaluation_batches(self, samples: Samples, batches: int | None) -> Iterator[list[Batch]]:
        """Yield `batches` global batches, or all samples for None, each as its micro-batches."""
        for rows, positions in self.evaluation_rows(samples, batches):
            yield self._micro_batches(rows, positions)

    def evaluation_rows(
        self, samples: Samples, batches: int | None
    ) -> Iterator[tuple[Rows, np.ndarray]]:
        """Yield this rank's rows of each evaluation batch, on the host, with their positions.

        The samples are spread evenly over the set. The last batch is padded, so that every rank
        runs the same number of forward passes.
        """
        count = len(samples)
        if batches:
            count = min(count, batches * self.global_batch_size)
        for first in range(0, count, self.global_batch_size):
            positions = first + self._local_rows()
            indices = np.minimum(positions, count - 1) * len(samples) // count
            rows = samples.read(indices, self.vocabulary)
            is_padding = positions >= count
            rows.token_mask[is_padding] = rows.loss_mask[is_padding] = False
            rows.starts[is_padding, 1:] = False  # one document, so DPO finds no pair in it
            yield rows, positions

    def _local_rows(self) -> np.ndarray:
        local_batch_size = self.global_batch_size // self.ranks
        return np.arange(self.rank * local_batch_size, (self.rank + 1) * local_batch_size)

    def _micro_batches(self, rows: Rows, positions: np.ndarray) -> list[Batch]:
        labels = np.where(rows.loss_mask, rows.ids, IGNORED_LABEL)[:, 1:]
        columns = (
            self._to_device(torch.from_numpy(array)).split(self.micro_batch_size)
            for array in (rows.ids[:, :-1], labels, rows.token_mask[:, :-1], positions)
        )
        starts = torch.from_numpy(rows.starts[:, :-1]).split(self.micro_batch_size)
        documents = map(self._documents, starts)
        return [Batch(*fields) for fields in zip(*columns, documents, strict=True)]

    def _documents(self, starts: Tensor) -> Documents | None:
        if not self.separates_documents:
            return None
        documents = Documents(starts)
        documents.positions = self._to_device(documents.positions)
        documents.offsets = self._to_device(documents.offsets)
        return documents

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cuda":  # a copy from pageable memory may block the host
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)


def prefetch(
    read: Callable[[int], T], steps: range, device: torch.device, check: Callable[[int], None]
) -> Generator[tuple[T, list[Future]], None, None]:
    """Yield `read(step)` for each step, while a thread runs `check(step)` and the next read.

    Each result comes with the futures of that background work. An error in a read is raised only
    when its step is reached, so the steps before it still run.
    """
    with ThreadPoolExecutor(1, "prefetch", _set_device, (device,)) as pool:
        upcoming = pool.submit(read, steps.start) if steps else Future()
        for step in steps:
            batches = upcoming.result()
            background: list[Future] = [pool.submit(check, step)]
            if step + 1 in steps:
                upcoming = pool.submit(read, step + 1)
                background.append(upcoming)
            yield batches, background


def _set_device(device: torch.device) -> None:
    # A new thread starts on GPU 0, and pinning memory would create a context there.
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
