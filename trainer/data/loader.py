"""Hands a rank its micro-batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshmoe.models.attention.documents import Documents
from meshmoe.models.kernels.loss import IGNORED_LABEL
from meshmoe.trainer.data.mixture import Mixture
from meshmoe.trainer.data.samples import Rows, Samples


class Batch(NamedTuple):
    """Each is [B, S]."""

    tokens: Tensor
    labels: Tensor  # IGNORED_LABEL where there is nothing to learn
    real: Tensor  # false on padding
    samples: Tensor  # [B]: each sequence's number in the run
    documents: Documents | None = None  # None: each row is one


@dataclass(frozen=True)
class Loader:
    """Rank r takes the r-th run of each global batch. There is no cursor to save or to lose."""

    vocabulary: int
    global_batch_size: int
    micro_batch_size: int
    rank: int
    ranks: int
    device: torch.device
    separates_documents: bool = False

    def training(self, samples: Mixture | Samples, first: int, seed: int | None) -> list[Batch]:
        """The step that starts with the run's sample number `first`."""
        positions = first + self._own_rows()
        return self._micro_batches(samples.drawn(positions, seed, self.vocabulary), positions)

    def evaluation(self, samples: Samples, batches: int | None) -> Iterator[Batch]:
        for rows, positions in self.evaluation_rows(samples, batches):
            yield from self._micro_batches(rows, positions)

    def evaluation_rows(
        self, samples: Samples, batches: int | None
    ) -> Iterator[tuple[Rows, np.ndarray]]:
        """The same samples in any layout. Padding fills the last batch, so all ranks run alike."""
        count = min(len(samples), batches * self.global_batch_size) if batches else len(samples)
        for first in range(0, count, self.global_batch_size):
            positions = first + self._own_rows()
            indices = np.minimum(positions, count - 1) * len(samples) // count
            rows = samples.read(indices, self.vocabulary)
            rows.real[positions >= count] = rows.labelled[positions >= count] = False
            yield rows, positions

    def _own_rows(self) -> np.ndarray:
        share = self.global_batch_size // self.ranks
        return np.arange(self.rank * share, (self.rank + 1) * share)

    def _on_device(self, tensor: Tensor) -> Tensor:
        """A copy from memory that is not pinned may make the host wait."""
        pinned = tensor.pin_memory() if self.device.type == "cuda" else tensor
        return pinned.to(self.device, non_blocking=True)

    def _micro_batches(self, rows: Rows, numbers: np.ndarray) -> list[Batch]:
        labels = np.where(rows.labelled, rows.ids, IGNORED_LABEL)[:, 1:]
        parts = (
            self._on_device(torch.from_numpy(array)).split(self.micro_batch_size)
            for array in (rows.ids[:, :-1], labels, rows.real[:, :-1], numbers)
        )
        starts = torch.from_numpy(rows.starts[:, :-1]).split(self.micro_batch_size)
        return [Batch(*one) for one in zip(*parts, map(self._documents, starts), strict=True)]

    def _documents(self, starts: Tensor) -> Documents | None:
        if not self.separates_documents:
            return None
        documents = Documents(starts)
        documents.positions = self._on_device(documents.positions)
        documents.offsets = self._on_device(documents.offsets)
        return documents
