from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from meshmoe.models.config.fields import (
    Count,
    Fraction,
    NoEffect,
    NonNegative,
    PathText,
    Whole,
    fixed,
    free,
    refuse_idle,
    reported,
)


@dataclass(frozen=True)
class SourceConfig:
    path: PathText | None = None
    weight: NonNegative = 1.0


@dataclass(frozen=True)
class DataConfig:
    """The training data, which a resume knows by its tokens. See [data](data.md)."""

    kind: Literal["stdlib", "text", "tokens", "mixture"] = free("stdlib")
    """Set by the preset."""
    path: PathText | None = free(None)
    """A file or folder for `text`; for `tokens`, a prepared folder, or `.npy` or `.bin` files."""
    sources: dict[str, SourceConfig] = reported({})
    """For `mixture`. A path is text or tokens, and a weight is a share of the samples."""
    tokenizer: PathText | None = free("bytes")
    """`bytes`, or a Hugging Face name or folder. A loaded model brings its own. null, for `tokens`
    and `mixture`: the one that prepared the data, or else the largest id sets the vocabulary."""
    mask_documents: bool = fixed(False)
    """Attention and positions stop at document borders. For conversations they always do."""
    end_token: Whole | None = fixed(None)
    """The id that ends a document, in files that do not mark them. null: the tokenizer's."""
    shuffle: bool = fixed(True)
    """Visit each epoch's samples in an order drawn from the seed."""
    eval_fraction: Fraction = fixed(0.05)
    """The share at the end of the data that is held out, whether or not the run evaluates."""
    too_long: Literal["drop", "truncate"] | None = fixed(None)
    """For conversations longer than `train.seq_length`. null: drop, and refuse to drop over 1%."""
    skip_steps: list[tuple[Count, Count]] = reported([])
    """For each [a, b], step a passes over the batches that steps a to b would have read."""

    def __post_init__(self) -> None:
        if self.kind != "mixture" and self.sources:
            raise NoEffect("data.sources", f"with data={self.kind}. Add data=mixture")
        if not self.mask_documents:
            refuse_idle(self, "data", ["end_token"], "without data.mask_documents=true")
        if self.kind == "mixture":
            self._check_sources()
        elif self.kind == "stdlib":
            refuse_idle(self, "data", ["path"], "with data=stdlib. Add data=text or data=tokens")
        elif self.path is None:
            raise ValueError(f"data={self.kind} needs data.path.")
        if self.kind in ("stdlib", "text") and self.tokenizer is None:
            raise ValueError(f"data={self.kind} needs a tokenizer. Set data.tokenizer=bytes.")
        for first, last in self.skip_steps:
            if first > last:
                raise ValueError(f"data.skip_steps: [{first},{last}] ends before it starts.")
        for one, other in pairwise(sorted(self.skip_steps)):
            if one[0] == other[0]:
                raise ValueError(
                    f"data.skip_steps has two ranges that start at {one[0]}. Join them."
                )

    def _check_sources(self) -> None:
        refuse_idle(self, "data", ["path"], "with data=mixture. Set data.sources.NAME.path")
        for name, source in self.sources.items():
            if not name or source.path is None:
                raise ValueError(f"data.sources.{name or 'NAME'}.path is not set.")
        if not any(source.weight for source in self.sources.values()):
            raise ValueError(
                "data=mixture needs a source with a weight above 0: data.sources.NAME.path=PATH "
                "data.sources.NAME.weight=2"
            )
