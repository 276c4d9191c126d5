"""Defines all that the cost model knows of a model: its parameters, and traces of its blocks.

These are plain data. `probe.profiler` fills them from the meta model and from traces with fake
tensors, and caches them on disk. Nothing here depends on what a block computes, so a new kind of
attention or a user's layer needs no change to the planner.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from meshmoe.trainer.config.job import TeacherModel
from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.data.images import ImageRef
from meshmoe.trainer.planner.cost.machine import Collective


@dataclass(frozen=True)
class Parameter:
    """One parameter's shape, and how the trainer distributes and updates it."""

    shape: tuple[int, ...]  # unsharded, with the vocabulary's padding
    axes: tuple[str, ...]  # what each dimension means, as its module declares
    splits: tuple[tuple[int, str], ...]  # dimensions, each with the mesh axis that splits it
    replicated_over: str  # the axis of the tensor ranks that all-reduce its gradient
    in_expert_unit: bool  # it is sharded on the expert mesh, not on the dense one
    trainable: bool
    optimizer_states: int
    uses_muon: bool
    element_bytes: float = 4  # with an fp32 master. Below 1 it is packed, and FSDP gathers it so.

    def local_shape(self, layout: Layout) -> list[int]:
        """Return the shape that its module computes with, before FSDP shards the rows."""
        shape = list(self.shape)
        for dim, axis in self.splits:
            shape[dim] //= layout.size(axis)
        return shape

    @property
    def is_matmul_weight(self) -> bool:
        """Whether it is a matrix of a linear layer or of experts, and not a router's or a bias."""
        return (
            len(self.axes) - ("expert" in self.axes) - ("part" in self.axes) == 2
            and "choice" not in self.axes
        )

    def size_of(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)]


@dataclass(frozen=True)
class ModelParameters:
    """The parameters of a model, for one tensor-parallel size.

    Layers are of the same kind if they have the same modules, settings and frozen parameters.
    """

    count: int  # without padding
    layer_kinds: tuple[int, ...]  # for each layer, an index into `blocks`
    blocks: list[list[Parameter]]
    # Those outside the layers: on a first stage, on a last stage, and on a stage that is both.
    first: list[Parameter]
    last: list[Parameter]
    both: list[Parameter]


class Variant(NamedTuple):
    """The settings that change which operations a block runs. Each variant has its own trace.

    The rest of a layout only scales a trace (the micro-batch, a ring of more than two ranks) or
    acts around the block (FSDP, the dispatcher, the pipeline, full recompute).
    """

    layer: int  # the first layer of its kind
    input_requires_grad: bool  # false while all that comes before the block is frozen
    tensor: int
    ulysses: int
    ring: int  # 1 or 2
    selective: bool = False
    defers_wgrad: bool = False


class Level(NamedTuple):
    """The bytes that a block holds at one moment of its trace."""

    variable: int  # proportional to the number of tokens
    fixed: int  # such as masks, and copies of weights
    gradients: int  # of parameters, produced so far


class Message(NamedTuple):
    """Collective calls of one size that a block makes in one pass."""

    axis: str
    collective: Collective
    size: int  # bytes of the full buffer
    backward: bool
    recomputed: bool  # full recompute repeats it: it comes before the last tensor is saved
    in_experts: bool  # the shared experts send it, at a time that the dispatcher chooses
    calls: int


@dataclass(frozen=True)
class ExpertsTrace:
    """What the routed experts of a block were given and kept, with all experts on one rank."""

    tokens: int
    top_k: int
    token_bytes: int  # of one token, as the dispatcher sends it
    saved: int  # bytes kept for the backward pass, besides the tokens
    deferred: int  # bytes kept for a deferred wgrad, besides the tokens and their gradient
    output_is_saved: bool  # so full recompute must run the down-projection and the combine again
    # The rest of the block's memory while they run.
    forward_level: Level
    backward_level: Level
    level_after_backward: Level


@dataclass(frozen=True)
class BlockTrace:
    """One forward and backward pass of a block on one sequence, without its routed experts.

    Which moment is the peak depends on the micro-batch size, so each peak is a list of candidates.
    """

    tokens: int  # of this rank, before sequence parallelism
    has_backward: bool
    saved: Level  # after the forward pass, with the input and without the output
    deferred: Level  # after the backward pass
    forward_peaks: list[Level]
    early_backward_peaks: list[Level]  # before the routed experts' backward pass
    late_backward_peaks: list[Level]  # after it, or all through a block that has no experts
    gradient_bytes: int
    forward_matmul_flops: int
    backward_matmul_flops: int
    attention_flops: int  # of the forward pass, as are the next two
    allocated: int
    operations: int
    messages: list[Message]
    experts: ExpertsTrace | None
    failure: str | None = None  # why a user's class was replaced by the default one


@dataclass(frozen=True)
class EncoderParameters:
    """The parameters of a vision encoder, for one tensor-parallel size."""

    parameters: list[Parameter]
    backward_layers: int  # those that the backward pass reaches, counted from the last

    @property
    def is_trained(self) -> bool:
        return any(one.trainable for one in self.parameters)


class ImageLoad(NamedTuple):
    """The work of the encoder's busiest data-parallel rank, in an average step."""

    images: float = 0
    patches: float = 0
    pairs: float = 0  # of patches that attend to each other
    most_patches: int = 0  # of any rank, in any sampled step
    imbalance: float = 1  # its FLOPs over the mean rank's


class ImageProfile(Protocol):
    """The sizes of a run's images."""

    count: float  # in an average step, as are the next two
    patches: float
    flops: float  # of the forward pass
    largest: int  # the patches of the corpus's largest image

    @property
    def steps(self) -> Sequence[Sequence[ImageRef]]:
        """The images of each sampled global batch."""

    def busiest(self, ranks: int) -> ImageLoad:
        """Balance the images over so many data-parallel ranks."""

    def most_patches(self, rows: int) -> int:
        """Return the most patches that a rank's local batch of so many sequences has."""

    def largest_in_wave(self, micro_batch_size: int, micro_batches: int) -> float:
        """Return the patches of the largest image in an average wave."""


class ModelProfile(Protocol):
    """The source of these. A method raises `UserError` where the trainer would refuse to run."""

    document_length: int | None  # None: attention is not masked between documents
    trace_failure: str | None
    teacher: TeacherModel | None
    trains: bool  # false for the profile of a frozen model

    @property
    def frozen(self) -> "ModelProfile | None":
        """The profile of DPO's reference, or of the teacher."""

    def parameters(self, tensor: int) -> ModelParameters: ...

    def block(self, variant: Variant) -> BlockTrace: ...

    @property
    def images(self) -> ImageProfile | None:
        """None if the run trains on no image. An encoder is then frozen and idle."""

    def encoder(self, tensor: int) -> EncoderParameters: ...


def elements_per_expert(parameters: list[Parameter]) -> int:
    """Count the weights that one (token, expert) pair is multiplied by."""
    routed = [one for one in parameters if "expert" in one.axes]
    return sum(math.prod(one.shape) // one.size_of("expert") for one in routed)


def without_adapters(parameters: list[Parameter]) -> list[Parameter]:
    """Leave out LoRA's matrices."""
    return [one for one in parameters if "rank" not in one.axes]
