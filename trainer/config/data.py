"""The `data` section: where the training tokens come from, and how they become samples."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from meshmoe.models.config.fields import (
    Count,
    Fraction,
    NoEffect,
    NonNegative,
    NonNegativeInt,
    PathOrUrl,
    PathText,
    fixed,
    free,
    refuse_unused,
    reported,
)


@dataclass(frozen=True)
class SourceConfig:
    """One source of a mixture, and its relative weight."""

    path: PathText | None = None
    weight: NonNegative = 1.0


@dataclass(frozen=True)
class DataConfig:
    """The training data. A resumed run recognises it by its tokens. See [data](data.md)."""

    kind: Literal["stdlib", "text", "tokens", "mixture"] = free("stdlib")
    """Set by the preset."""
    path: PathText | None = free(None)
    """A file or folder for `text`; for `tokens`, a prepared folder, or `.npy` or `.bin` files."""
    sources: dict[str, SourceConfig] = reported({})
    """For `mixture`. A path is text or tokens, and a weight is the source's relative number of
    samples."""
    tokenizer: PathOrUrl | None = free("bytes")
    """`bytes`, or a Hugging Face name or folder. A pretrained model brings its tokenizer. null, for
    `tokens` and `mixture`: the one that prepared the data, or else the largest id sets the
    vocabulary."""
    mask_documents: bool = fixed(False)
    """Attention does not cross document boundaries, and positions restart at them. Conversations
    are always masked so."""
    end_token: NonNegativeInt | None = fixed(None)
    """The id that ends a document, in files that do not mark documents. null: the tokenizer's."""
    shuffle: bool = fixed(True)
    """Visit each epoch's samples in an order drawn from the seed."""
    eval_fraction: Fraction = fixed(0.05)
    """The fraction at the end of the data that is held out, whether or not the run evaluates."""
    too_long: Literal["drop", "truncate"] | None = fixed(None)
    """What to do with conversations longer than `train.seq_length`. null: drop them, but refuse to
    drop over 1%."""
    skip_steps: list[tuple[Count, Count]] = reported([])
    """For each [a, b], step a skips the batches that steps a to b would have read."""

    def __post_init__(self) -> None:
        if self.kind != "mixture" and self.sources:
            raise NoEffect("data.sources", f"with data={self.kind}. Add data=mixture")
        if not self.mask_documents:
            refuse_unused(self, "data", ["end_token"], "without data.mask_documents=true")
        if self.kind == "mixture":
            self._check_sources()
        elif self.kind == "stdlib":
            refuse_unused(self, "data", ["path"], "with data=stdlib. Add data=text or data=tokens")
        elif self.path is None:
            raise ValueError(f"data={self.kind} needs data.path.")
        if self.kind in ("stdlib", "text") and self.tokenizer is None:
            raise ValueError(f"data={self.kind} needs a tokenizer. Set data.tokenizer=bytes.")
        self._check_skip_steps()

    def _check_skip_steps(self) -> None:
        for first, last in self.skip_steps:
            if first > last:
                raise ValueError(f"data.skip_steps: [{first},{last}] ends before it starts.")
        for one, other in pairwise(sorted(self.skip_steps)):
            if one[0] == other[0]:
                raise ValueError(
                    f"data.skip_steps has two ranges that start at {one[0]}. Join them."
                )

    def _check_sources(self) -> None:
        refuse_unused(self, "data", ["path"], "with data=mixture. Set data.sources.NAME.path")
        for name, source in self.sources.items():
            if not name or source.path is None:
                raise ValueError(f"data.sources.{name or 'NAME'}.path is not set.")
        if not any(source.weight for source in self.sources.values()):
            raise ValueError(
                "data=mixture needs a source with a weight above 0: data.sources.NAME.path=PATH "
                "data.sources.NAME.weight=2"
            )
