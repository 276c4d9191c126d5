"""What a checkpoint's JSON files hold. docs/checkpoint-format.md describes them for other tools.

Every later release must open what this one writes: add fields only with a default.
"""

import json
import math
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from pydantic import StringConstraints

FORMAT = 1
MANIFEST, STATE, TENSORS = "manifest.json", "state.json", "tensors.json"
SOURCE = "source.json"  # of a run that began with a pretrained model
MODEL, OPTIMIZER = "model/", "optimizer/"
ROUTER_BIAS = ".router.bias"  # ends the names under MODEL that are not parameters
TRAINING_DATA = "train"  # the whole run's count
DATA_SOURCE, FORMER_SOURCE = "source/", "former/"  # before a name, and before a fingerprint

Kind = Literal["checkpoint", "shards"]
FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]  # never outside the folder


@dataclass(frozen=True)
class FileRecord:
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    format: int
    kind: Kind
    files: dict[FileName, FileRecord]


@dataclass(frozen=True)
class Chunk:
    """A box within a whole tensor, which `file` holds under the tensor's name."""

    file: FileName
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class TensorRecord:
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    chunks: tuple[Chunk, ...] = ()

    @property
    def bytes(self) -> int:
        return 4 * math.prod(self.shape)


@dataclass(frozen=True)
class DataCount:
    samples: int  # read or passed over so far
    fingerprint: str
    checksum: str | None = None  # of all its ids, where that is known


@dataclass(frozen=True)
class LossScaleState:
    value: float
    calm_steps: int


@dataclass(frozen=True)
class RunState:
    """All but the tensors."""

    step: int
    tokens: int
    lr: float
    loss: float | None  # None: not finite
    eval_loss: float | None
    optimizer_updates: int
    loss_scale: LossScaleState | None
    data: dict[str, DataCount]
    tokenizer: dict[str, Any]
    wandb_id: str
    layout: dict[str, dict[str, int]]
    config: dict[str, Any]
    format: int = FORMAT
    unseen_fraction: float = 1.0  # of the data's end, on which no step so far has trained
    diverged: bool = False  # this step's loss, gradient or evaluation was not finite


def to_json(value: Any, indent: int | None = 1) -> bytes:
    return json.dumps(value, default=asdict, indent=indent, allow_nan=False).encode() + b"\n"
