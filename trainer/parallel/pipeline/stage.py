"""A run of layers on this rank, with the plans applied. With no pipeline, the whole model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from meshmoe.models.context import PassContext, RouterReport
from meshmoe.models.decoder import Decoder
from meshmoe.models.kernels.postponed import Postponed
from meshmoe.trainer.parallel.fsdp.resident import ResidentWeights
from meshmoe.trainer.parallel.fsdp.units import Units
from meshmoe.trainer.parallel.shards import ParameterShard


@dataclass(frozen=True)
class Stage:
    index: int
    module: Decoder
    units: Units
    resident: ResidentWeights
    shards: list[ParameterShard]
    postponed: Postponed | None  # where the schedule puts the weights' gradients off


class Pass(NamedTuple):
    """This rank's positions of one micro-batch."""

    tokens: Tensor
    labels: Tensor | None
    context: PassContext


class StepWork(NamedTuple):
    micro_batches: int
    make_pass: Callable[[int], Pass]
    loss_weight: Tensor
    # Told of each forward pass: its summed loss, if it ended in one, and its routers' reports.
    record: Callable[[Tensor | None, Mapping[int, RouterReport]], None]
