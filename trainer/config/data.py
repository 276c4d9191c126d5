from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from trainer.config.fields import Count, Fraction, PathText, refuse_idle


@dataclass(frozen=True)
class DataConfig:
    """The training data. See [training](training.md#data)."""

    kind: Literal["stdlib", "text", "tokens"] = "stdlib"
    """Set by the preset."""
    path: PathText | None = None
    """A file or folder for `text`; a `.npy` file for `tokens`."""
    tokenizer: PathText | None = "bytes"
    """`bytes`, or a Hugging Face name or folder. A loaded model brings its own. null, only for
    `tokens`: the largest id sets the vocabulary."""
    shuffle: bool = True
    """Visit each epoch's samples in an order drawn from the seed."""
    eval_fraction: Fraction = 0.05
    """The share at the end of the data that is held out, whether or not the run evaluates."""
    skip_steps: list[tuple[Count, Count]] = field(default_factory=list)
    """For each [a, b], step a passes over the batches that steps a to b would have read."""

    def __post_init__(self) -> None:
        if self.kind == "stdlib":
            refuse_idle(self, "data", ["path"], "with data=stdlib. Add data=text or data=tokens")
        elif self.path is None:
            raise ValueError(f"data={self.kind} needs data.path.")
        if self.kind != "tokens" and self.tokenizer is None:
            raise ValueError(f"data={self.kind} needs a tokenizer. Set data.tokenizer=bytes.")
        for first, last in self.skip_steps:
            if first > last:
                raise ValueError(f"data.skip_steps: [{first},{last}] ends before it starts.")
        for one, other in pairwise(sorted(self.skip_steps)):
            if one[0] == other[0]:
                raise ValueError(
                    f"data.skip_steps has two ranges that start at {one[0]}. Join them."
                )
