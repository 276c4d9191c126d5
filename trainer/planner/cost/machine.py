"""Describes a cluster to the cost model: its size, its speeds and its overheads."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, get_args

from annotated_types import Ge, Le
from pydantic import TypeAdapter, ValidationError

from meshmoe.models.config.fields import DeviceType, Precision
from meshmoe.trainer.errors import UserError

Collective = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send"]
COLLECTIVES: tuple[Collective, ...] = get_args(Collective)
_Rate = Annotated[float, Ge(1), Le(1e20)]
_Seconds = Annotated[float, Ge(0), Le(60)]

# The fractions of a data sheet's peaks that training is assumed to reach. None has been measured.
_EFFICIENCY = {"matmul": 0.65, "attention": 0.33, "memory": 0.75, "link": 0.7}
_NODE_LATENCY, _NETWORK_LATENCY = 1e-5, 3e-5
_OPERATION_SECONDS = 1e-5


def fraction_sent(collective: Collective, ranks: int) -> float:
    """Return the bytes that one rank sends for each byte of the full buffer, with a ring."""
    if collective == "send":
        return 1
    if collective == "all_reduce":  # a reduce-scatter, and then an all-gather
        return 2 * (1 - 1 / ranks)
    return 1 - 1 / ranks


def latency_steps(collective: Collective, ranks: int) -> float:
    """Return the latency of a collective, as a multiple of its latency between two ranks."""
    return 1 if collective == "send" else (1 + math.log2(ranks)) / 2


@dataclass(frozen=True)
class Link:
    latency: _Seconds
    bandwidth: _Rate  # bytes a second that one rank sends


Links = dict[Collective, Link]


@dataclass(frozen=True)
class Speeds:
    """What one rank reaches while all ranks are busy."""

    matmul: _Rate  # FLOP/s
    attention: _Rate
    memory: _Rate  # bytes read and written, a second
    operation: _Seconds  # that the host needs to launch one small operation
    within: Links  # a node
    across: Links  # nodes

    def with_fallback(self, other: "Speeds") -> "Speeds":
        """Fill in the links that are missing here from `other`."""
        within, across = other.within | self.within, other.across | self.across
        return dataclasses.replace(self, within=within, across=across)


def _links(latency: float, peak_bandwidth: float) -> Links:
    return dict.fromkeys(COLLECTIVES, Link(latency, peak_bandwidth * _EFFICIENCY["link"]))


class Peaks(NamedTuple):
    """A data sheet's figures: FLOP/s, and three bandwidths in bytes a second."""

    flops: float | None = None
    memory: float | None = None
    node: float | None = None
    network: float | None = None

    def with_fallback(self, other: Speeds) -> Speeds:
        """Return the speeds that these peaks promise, and those of `other` where one is unset."""
        return Speeds(
            self.flops * _EFFICIENCY["matmul"] if self.flops else other.matmul,
            self.flops * _EFFICIENCY["attention"] if self.flops else other.attention,
            self.memory * _EFFICIENCY["memory"] if self.memory else other.memory,
            other.operation,
            _links(_NODE_LATENCY, self.node) if self.node else other.within,
            _links(_NETWORK_LATENCY, self.network) if self.network else other.across,
        )


_GLOO: Links = dict.fromkeys(COLLECTIVES, Link(3e-4, 1e9))
_H100 = Peaks(989e12, 3.35e12, 450e9, 50e9)
# For when nothing is measured or given: one core of a server, and an H100.
DEFAULT_SPEEDS = {
    "cpu": Speeds(6e10, 3e10, 1.5e10, 3e-6, _GLOO, _GLOO),
    "cuda": _H100.with_fallback(Speeds(1, 1, 1, _OPERATION_SECONDS, {}, {})),
}


class Overheads(NamedTuple):
    """What a step costs on a type of device, besides its FLOPs and the bytes that it sends."""

    # The bytes of memory traffic in a forward pass, for each byte of:
    allocated: float  # what a block's trace allocates
    saved: float  # what the routed experts save, and what selective recompute makes again
    expert_rows: float  # their permuted tokens
    weights: float
    logits: float
    # The operations that the host launches in a forward pass, for each:
    traced_operation: float  # operation in a block's trace, where views count and nothing is fused
    experts_call: float
    expert: float
    dispatch_chunk: float
    parameter: float  # tensor that FSDP or the optimizer handles
    load_deviation: float  # the standard deviation of an expert's load, over the mean
    straggler_seconds: float  # by which a rank is late for a collective
    recompute: float  # a layer's second forward pass, over its first
    bubble: float  # the fraction that is lost: a core runs faster while its neighbours wait


OVERHEADS = {
    # Fitted to about 300 timed layouts of six small models, on two ranks, early in training.
    "cpu": Overheads(5, 10, 6, 2, 10, 1.5, 120, 3.5, 100, 40, 0.6, 3e-4, 1.3, 0.7),
    # Estimated from the code, with a router that its auxiliary loss balances. None is measured.
    "cuda": Overheads(1.3, 3, 4, 1, 6, 0.75, 70, 0, 50, 12, 0.2, 0, 1, 1),
}


@dataclass(frozen=True)
class Machine:
    """The cluster that a plan is for."""

    name: str
    device_type: DeviceType
    precision: Precision
    nodes: int
    per_node: int
    memory: int  # bytes of one device
    reserved: int  # of those, what a plan leaves free
    speeds: Speeds
    source: str  # where the speeds come from, in words
    peak_flops: float | None
    fp8_gain: float = 1  # the rate of FP8 matmuls over that of the others. 1: they are emulated.

    @property
    def world_size(self) -> int:
        return self.nodes * self.per_node

    @property
    def usable(self) -> int:
        return self.memory - self.reserved

    def with_nodes(self, nodes: int) -> "Machine":
        return dataclasses.replace(self, nodes=nodes)


@dataclass(frozen=True)
class Calibration:
    """The content of a calibration file. Links that the measured ranks did not have are empty."""

    format: Literal[1]
    name: str
    device_type: DeviceType
    precision: Precision
    per_node: Annotated[int, Ge(1), Le(1 << 16)]
    memory: Annotated[int, Ge(1)]
    speeds: Speeds

    def to_json(self) -> bytes:
        return TypeAdapter(Calibration).dump_json(self, indent=2) + b"\n"

    @staticmethod
    def read(path: Path) -> "Calibration":
        try:
            data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")  # an editor's byte-order mark
            return TypeAdapter(Calibration).validate_json(data, strict=True)
        except OSError as error:
            raise UserError(f"cluster.calibration: {path}: {error.strerror}.") from None
        except ValidationError as error:
            first = error.errors()[0]
            where = f", at {'.'.join(map(str, first['loc']))}" if first["loc"] else ""
            raise UserError(
                f"cluster.calibration: {path} is not from `meshmoe plan +calibrate=FILE`: "
                f"{first['msg']}{where}"
            ) from None
