"""The schema of a checkpoint's JSON files. docs/checkpoint-format.md describes it for other tools.

The field names are the file format. Every later release must open what this one writes, so never
rename a field, and add one only with a default.
"""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

from pydantic import StringConstraints

# Format 2 is written only where an older reader would go wrong: with a base, or with a reference.
FORMAT, PLAIN_FORMAT = 2, 1
MANIFEST, STATE, TENSORS = "manifest.json", "state.json", "tensors.json"
SOURCE = "source.json"  # only in a run that began with a pretrained model
BASE = "base.json"  # only with LoRA, where the checkpoint holds adapters and no base weights
TEACHER = "teacher.json"  # only with distillation

# Tensor names.
MODEL, OPTIMIZER, REFERENCE = "model/", "optimizer/", "reference/"
ROUTER_BIAS = ".router.bias"  # the suffix of a router's load-balancing bias, which is a buffer

# Keys of `RunState.data`.
TRAINING_DATA = "train"  # the count over all sources
DATA_SOURCE = "source/"  # followed by a source's name
FORMER_SOURCE = "former/"  # followed by the fingerprint of a source that the run has dropped

Kind = Literal["checkpoint", "shards"]
FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]  # cannot leave the folder


@dataclass(frozen=True)
class FileRecord:
    """The size and checksum of a file, as it was written."""

    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """manifest.json: the format's version, and a record of every other file."""

    format: int
    kind: Kind
    files: dict[FileName, FileRecord]


@dataclass(frozen=True)
class Chunk:
    """A slice of a global tensor, which `file` holds under the tensor's name."""

    file: FileName
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class TensorRecord:
    """An entry of tensors.json: a global tensor, and the chunks that tile it. All are fp32."""

    shape: tuple[int, ...]
    axes: tuple[str, ...]  # what each dimension means, such as "expert" or "heads"
    chunks: tuple[Chunk, ...] = ()

    @property
    def bytes(self) -> int:
        return 4 * math.prod(self.shape)


@dataclass(frozen=True)
class DataCount:
    """How far the run has read in some data, and what identifies that data."""

    samples: int  # read or skipped so far
    fingerprint: str
    checksum: str | None = None  # of all its token ids, where that is known


@dataclass(frozen=True)
class LossScaleState:
    """The state of fp16's dynamic loss scaling."""

    value: float
    calm_steps: int  # good steps since the last overflow or increase


@dataclass(frozen=True)
class AveragedStep:
    """A checkpoint that went into an average."""

    path: str
    step: int


@dataclass(frozen=True)
class RunState:
    """state.json: everything that a resume needs besides the tensors."""

    step: int
    tokens: int
    lr: float
    loss: float | None  # None if it was not finite
    eval_loss: float | None
    optimizer_updates: int
    loss_scale: LossScaleState | None
    data: dict[str, DataCount]
    tokenizer: dict[str, Any]
    wandb_id: str
    layout: dict[str, dict[str, int]]
    config: dict[str, Any]
    format: int = PLAIN_FORMAT
    unseen_fraction: float = 1.0  # the tail of the data on which no step has trained
    diverged: bool = False  # this step's loss, gradient or evaluation was not finite
    expert_load: list[list[int]] | None = None  # this step's tokens, by MoE layer and expert
    ramp_offset: int = 0  # samples trained on, minus those that the config's batch sizes imply
    callbacks: dict[str, str] = field(default_factory=dict)  # each one's state, as JSON text
    stop_reason: str | None = None  # why a callback has stopped the run at this step
    average_of: tuple[AveragedStep, ...] = ()  # if set, it has no training state to resume from


@dataclass(frozen=True)
class Pinned:
    """A model that a run reads and does not save, and the checksums that identify it."""

    path: str  # a hub name, or the absolute path of a Hugging Face folder or of a checkpoint
    revision: str | None  # the commit of a hub name
    files: dict[str, str]  # the SHA-256 of each file that decides its weights


@dataclass(frozen=True)
class BaseRecord:
    """base.json: how to make the frozen weights again."""

    source: Pinned | None  # None: they are random
    upcycled: bool  # the source is dense
    seed: int  # of the weights that the source lacks, such as an upcycled model's routers


def to_json(value: Any, indent: int | None = 1) -> bytes:
    """Serialise these dataclasses as strict JSON, which has no NaN."""
    return json.dumps(value, default=asdict, indent=indent, allow_nan=False).encode() + b"\n"
