"""Adds rows for new tokens to a trained embedding and head.

They start at the mean of the trained rows, so that the model's predictions barely move (Hewitt,
2021, "Initializing New Word Embeddings for Pretrained Language Models").
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from meshmoe.models.config import ModelConfig
from meshmoe.trainer import hub
from meshmoe.trainer.data.tokenizer import Tokenizer
from meshmoe.trainer.pretrained.source import Shape, WeightSource

_VOCABULARY_TENSORS = "embed.weight", "head.weight", "head.bias"
_ROWS_PER_READ = 2048


def with_stored_vocabulary(model: ModelConfig, stored_size: int) -> ModelConfig:
    """Return the config of `model` as it was before its vocabulary grew beyond `stored_size`."""
    if (model.vocab_size or 0) <= stored_size:
        return model
    return replace(model, vocab_size=stored_size, pad_token_id=None)


def added_token_ids(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> range:
    """Return the ids that the tokenizer in the files `after` adds to the one in `before`."""
    if hub.TOKENIZER not in before or after.get(hub.TOKENIZER) in (None, before[hub.TOKENIZER]):
        return range(0)
    old, new = Tokenizer(before, "the loaded model"), Tokenizer(after, "the data")
    return range(old.size, new.size) if new.extends(old) else range(0)


class ResizedSource:
    """Wraps a source, and extends its embedding and head to `vocab_size` rows.

    Rows beyond the stored ones are new. So are those of the `added` ids: many models pad their
    vocabulary, and a new token may land on a padding row that was never trained.
    """

    def __init__(self, source: WeightSource, vocab_size: int, added: range) -> None:
        self._source = source
        self._stored_rows = source.shapes["embed.weight"][0]
        self._trained_rows = min(self._stored_rows, added.start) if added else self._stored_rows
        self._new_ranges = added, range(self._stored_rows, vocab_size)
        self._mean_row = functools.cache(self._compute_mean_row)
        self.shapes = {
            name: (vocab_size, *shape[1:]) if name in _VOCABULARY_TENSORS else shape
            for name, shape in source.shapes.items()
        }

    @property
    def num_new_rows(self) -> int:
        return len({row for rows in self._new_ranges for row in rows})

    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        if name not in _VOCABULARY_TENSORS:
            self._source.read(name, target, offsets)
            return
        first_row, *first_column = offsets
        columns = tuple(slice(at, at + target.shape[1]) for at in first_column)
        stored = target[: max(0, self._stored_rows - first_row)]
        if len(stored):
            self._source.read(name, stored, offsets)
        for new in self._new_ranges:
            rows = target[max(0, new.start - first_row) : max(0, new.stop - first_row)]
            if len(rows):
                rows.copy_(self._mean_row(name)[columns])

    def _compute_mean_row(self, name: str) -> Tensor:
        hidden = self.shapes[name][1:]  # a bias has none
        total = torch.zeros(hidden, dtype=torch.float64)
        for first in range(0, self._trained_rows, _ROWS_PER_READ):
            rows = torch.empty(min(_ROWS_PER_READ, self._trained_rows - first), *hidden)
            self._source.read(name, rows, (first, *[0] * len(hidden)))
            total += rows.sum(0, dtype=torch.float64)
        return (total / self._trained_rows).float()
