"""Adds rows for new tokens to a trained embedding and head.

They start at the mean of the old rows, so that the model's predictions barely move (Hewitt, 2021,
"Initializing New Word Embeddings for Pretrained Language Models").
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from meshmoe.models.config import ModelConfig
from meshmoe.trainer import hub
from meshmoe.trainer.data.tokenizer import Tokenizer
from meshmoe.trainer.pretrained.source import Shape, Source

_GROWN = "embed.weight", "head.weight"
_ROWS_AT_ONCE = 2048


def before_growth(model: ModelConfig, rows: int) -> ModelConfig:
    """Return the model as stored with a vocabulary of `rows`, if its own is larger."""
    if (model.vocab_size or 0) <= rows:
        return model
    return replace(model, vocab_size=rows, pad_token_id=None)


def added_tokens(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> range:
    """Return the ids that one tokenizer's files add to another's."""
    if hub.TOKENIZER not in before or after.get(hub.TOKENIZER) in (None, before[hub.TOKENIZER]):
        return range(0)
    old, new = Tokenizer(before, "the loaded model"), Tokenizer(after, "the data")
    return range(old.size, new.size) if new.extends(old) else range(0)


class Grown:
    def __init__(self, source: Source, vocabulary: int, added: range) -> None:
        """Rows past the source's are new, and so are the `added` ones that it held as padding."""
        self._source, self._stored = source, source.shapes[_GROWN[0]][0]
        self._added, self._vocabulary = added, vocabulary
        self.trained_rows = min(self._stored, added.start if added else self._stored)
        self.shapes = {
            name: (vocabulary, *shape[1:]) if name in _GROWN else shape
            for name, shape in source.shapes.items()
        }
        self._mean = functools.cache(self._mean_row)

    @property
    def new_rows(self) -> int:
        return len({*self._added, *range(self._stored, self._vocabulary)})

    def read(self, name: str, target: Tensor, offsets: Shape) -> None:
        if name not in _GROWN:
            self._source.read(name, target, offsets)
            return
        first, column = offsets
        if len(stored := target[: max(0, self._stored - first)]):
            self._source.read(name, stored, offsets)
        for new in (self._added, range(self._stored, self._vocabulary)):
            if len(rows := target[max(0, new.start - first) : max(0, new.stop - first)]):
                rows.copy_(self._mean(name)[column : column + target.shape[1]])

    def _mean_row(self, name: str) -> Tensor:
        total = torch.zeros(width := self.shapes[name][1], dtype=torch.float64)
        for first in range(0, self.trained_rows, _ROWS_AT_ONCE):
            rows = torch.empty(min(_ROWS_AT_ONCE, self.trained_rows - first), width)
            self._source.read(name, rows, (first, 0))
            total += rows.sum(0, dtype=torch.float64)
        return (total / self.trained_rows).float()
