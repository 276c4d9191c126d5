"""Hands a rank its micro-batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.kernels.loss import IGNORED_LABEL
from trainer.data.corpus import Samples
from trainer.data.order import sample_order


class Batch(NamedTuple):
    """Each is [B, S]."""

    tokens: Tensor
    labels: Tensor  # IGNORED_LABEL where there is nothing to learn
    real: Tensor  # false on padding
    samples: Tensor  # [B]: each sequence's number in the run


@dataclass(frozen=True)
class Loader:
    """Rank r takes the r-th run of each global batch. There is no cursor to save or to lose."""

    vocabulary: int
    global_batch_size: int
    micro_batch_size: int
    rank: int
    ranks: int
    device: torch.device

    def training(self, samples: Samples, first: int, seed: int | None) -> list[Batch]:
        """The step that starts with the run's sample number `first`."""
        positions = first + self._own_rows()
        indices = sample_order(positions, len(samples), seed)
        return self._micro_batches(samples, indices, positions, np.ones(len(indices), bool))

    def evaluation(self, samples: Samples, batches: int | None) -> Iterator[Batch]:
        """The same samples in any layout. Padding fills the last batch, so all ranks run alike."""
        count = min(len(samples), batches * self.global_batch_size) if batches else len(samples)
        for first in range(0, count, self.global_batch_size):
            positions = first + self._own_rows()
            indices = np.minimum(positions, count - 1) * len(samples) // count
            yield from self._micro_batches(samples, indices, positions, positions < count)

    def _own_rows(self) -> np.ndarray:
        share = self.global_batch_size // self.ranks
        return np.arange(self.rank * share, (self.rank + 1) * share)

    def _on_device(self, tensor: Tensor) -> Tensor:
        """A copy from memory that is not pinned may make the host wait."""
        pinned = tensor.pin_memory() if self.device.type == "cuda" else tensor
        return pinned.to(self.device, non_blocking=True)

    def _micro_batches(
        self, samples: Samples, indices: np.ndarray, positions: np.ndarray, real_rows: np.ndarray
    ) -> list[Batch]:
        rows, real, numbers = (
            self._on_device(torch.from_numpy(array))
            for array in (samples.read(indices, self.vocabulary), real_rows, positions)
        )
        real = real[:, None].expand(-1, samples.seq_length)
        whole = Batch(rows[:, :-1], rows[:, 1:].where(real, IGNORED_LABEL), real, numbers)
        parts = (tensor.split(self.micro_batch_size) for tensor in whole)
        return [Batch(*tensors) for tensors in zip(*parts, strict=True)]
