from dataclasses import dataclass
from typing import Literal

from trainer.config.fields import Fraction, PathText, refuse_idle


@dataclass(frozen=True)
class DataConfig:
    """The training data. See [training](training.md#data)."""

    kind: Literal["stdlib", "text", "tokens"] = "stdlib"
    """Set by the preset."""
    path: PathText | None = None
    """A file or folder for `text`; a `.npy` file for `tokens`."""
    tokenizer: Literal["bytes"] | None = "bytes"
    """What the ids mean. null, only for `tokens`: the largest id sets the vocabulary."""
    shuffle: bool = True
    """Visit each epoch's samples in an order drawn from the seed."""
    eval_fraction: Fraction = 0.05
    """The share at the end of the data that is held out, whether or not the run evaluates."""

    def __post_init__(self) -> None:
        if self.kind == "stdlib":
            refuse_idle(self, "data", ["path"], "with data=stdlib. Add data=text or data=tokens")
        elif self.path is None:
            raise ValueError(f"data={self.kind} needs data.path.")
        if self.kind != "tokens" and self.tokenizer is None:
            raise ValueError(f"data={self.kind} needs a tokenizer. Set data.tokenizer=bytes.")
