"""A cluster as the cost model sees it: its size, and the speeds that it reaches."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, get_args

import msgspec

from meshmoe.models.config.fields import DeviceType, Precision
from meshmoe.trainer.errors import UserError

Collective = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send"]
COLLECTIVES: tuple[Collective, ...] = get_args(Collective)
_Rate = Annotated[float, msgspec.Meta(ge=1, le=1e20)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=60)]

# The shares of a data sheet's peaks that training is taken to reach. None has been measured.
REACHED = {"matmul": 0.65, "attention": 0.33, "memory": 0.75, "link": 0.7}
_LATENCIES = 1e-5, 3e-5  # of a collective, within a node and across nodes
_OPERATION_SECONDS = 1e-5


@dataclass(frozen=True)
class Link:
    latency: _Seconds
    bandwidth: _Rate  # bytes a second that one rank sends


Links = dict[Collective, Link]


@dataclass(frozen=True)
class Speeds:
    """Of one rank, while all are busy."""

    matmul: _Rate  # FLOP/s
    attention: _Rate
    memory: _Rate  # bytes read and written, a second
    operation: _Seconds  # the host's, for one small operation
    within: Links
    across: Links

    def over(self, other: "Speeds") -> "Speeds":
        """With the other's links where these have none."""
        within, across = other.within | self.within, other.across | self.across
        return dataclasses.replace(self, within=within, across=across)


def _links(bandwidth: float, *, across: bool) -> Links:
    return dict.fromkeys(COLLECTIVES, Link(_LATENCIES[across], bandwidth * REACHED["link"]))


class Peaks(NamedTuple):
    """A data sheet's: FLOP/s, and bytes a second."""

    flops: float | None = None
    memory: float | None = None
    node: float | None = None
    network: float | None = None

    def over(self, other: Speeds) -> Speeds:
        """The speeds that these promise, and the other's where they are silent."""
        return Speeds(
            self.flops * REACHED["matmul"] if self.flops else other.matmul,
            self.flops * REACHED["attention"] if self.flops else other.attention,
            self.memory * REACHED["memory"] if self.memory else other.memory,
            other.operation,
            _links(self.node, across=False) if self.node else other.within,
            _links(self.network, across=True) if self.network else other.across,
        )


_NOTHING = Speeds(1, 1, 1, _OPERATION_SECONDS, {}, {})
_GLOO: Links = dict.fromkeys(COLLECTIVES, Link(3e-4, 1e9))
# Where nothing is measured or given: a server's core, and an H100.
USUAL = {
    "cpu": Speeds(6e10, 3e10, 1.5e10, 3e-6, _GLOO, _GLOO),
    "cuda": Peaks(989e12, 3.35e12, 450e9, 50e9).over(_NOTHING),
}


@dataclass(frozen=True)
class Machine:
    name: str
    device_type: DeviceType
    precision: Precision
    nodes: int
    per_node: int
    memory: int  # of one device
    reserved: int
    speeds: Speeds
    source: str  # of the speeds
    peak_flops: float | None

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
    """What was measured, as a file holds it. Links that the ranks did not have are left empty."""

    format: Literal[1]
    name: str
    device_type: DeviceType
    precision: Precision
    per_node: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
    memory: Annotated[int, msgspec.Meta(ge=1)]
    speeds: Speeds

    def encoded(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    @staticmethod
    def read(path: Path) -> "Calibration":
        try:
            data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
            return msgspec.json.decode(data, type=Calibration)
        except OSError as error:
            raise UserError(f"cluster.calibration: {path}: {error.strerror}.") from None
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise UserError(
                f"cluster.calibration: {path} is not from `meshmoe plan +calibrate=FILE`: {error}"
            ) from None
