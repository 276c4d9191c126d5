"""What each rank does for the doctor.

A rank only hands tasks to its `Worker`, and posts the results. It never opens the device or joins
a process group, so it can report whatever happens to those.
"""

import socket
from dataclasses import asdict, dataclass
from functools import partial

from meshmoe.launch.rank import LaunchError, Rank
from meshmoe.trainer.checks import collectives, suite
from meshmoe.trainer.checks.devices import device_name, device_of
from meshmoe.trainer.checks.result import Result
from meshmoe.trainer.checks.worker import SECONDS_TO_START, Task, Worker
from meshmoe.trainer.config.fields import DeviceType, Precision
from meshmoe.trainer.doctor.board import Board, Place

JOIN, LINKS = "collective/join", "collective/links"
_SECONDS_TO_COMPILE = 90.0


@dataclass(frozen=True)
class Settings:
    device_type: DeviceType
    precision: Precision
    seconds: float  # for a rank to appear, and for one check

    @property
    def patience(self) -> float:
        """For a rank to post its next result. Its worker may have to start and compile first."""
        return self.seconds + SECONDS_TO_START + _SECONDS_TO_COMPILE + 10


def joint_tasks(rank: Rank, place: Place, settings: Settings, node_size: int) -> dict[str, Task]:
    """Return those that all ranks run together, in order. A crash ends them, so ring is last."""
    precision, ranks, seconds = settings.precision, rank.world_size, settings.patience
    if ranks == 1:
        return {}
    tasks: dict[str, Task] = {
        JOIN: partial(collectives.join, rank, *place, seconds),
        "collective/gloo": partial(collectives.check_host_group, seconds),
    }
    for kind in collectives.COLLECTIVES:
        tasks[f"collective/{kind}"] = partial(collectives.check_collective, kind, precision)
    # The next rank, and the same place on the next node: that crosses each rank's own NIC.
    strides = (1, node_size) if 1 < node_size < ranks else (1,)
    tasks[LINKS] = partial(collectives.time_links, strides)
    return tasks | suite.ring_checks(settings.device_type, precision, ranks)


def examine(rank: Rank, place: Place, own: Settings) -> None:
    """Answer the roll call, make the checks that rank 0 orders, and post each result."""
    board = Board(place, own.seconds)
    about = {
        "host": socket.gethostname(),
        "node": rank.index - rank.local_index,
        "device_type": own.device_type,
        "device": device_name(own.device_type, device_of(rank, own.device_type).index),
    }
    board.post("here", rank.index, about)
    if (orders := board.order("orders", 2 * own.seconds)) is None:
        raise LaunchError(f"rank {rank.index} has not heard from rank 0 in {2 * own.seconds:g} s.")
    settings, names = Settings(**orders["settings"]), orders["checks"].get(str(rank.index))
    if names is None:  # too late
        return
    checks, _ = suite.kernel_checks(settings.device_type, settings.precision)
    with Worker(rank, settings.device_type) as worker:
        for name in names:
            result = Result("failed", message="rank 0's node can run this kernel, and this cannot")
            if name in checks:
                compiles = checks[name].kernel.startswith(("compiled", "triton"))
                seconds = settings.seconds + (_SECONDS_TO_COMPILE if compiles else 0)
                result = worker.run(checks[name], seconds)
            board.post(f"result/{name}", rank.index, asdict(result))
        longest = settings.patience * len(checks)
        for name, task in joint_tasks(rank, place, settings, orders["node_size"]).items():
            if not board.order(f"go/{name}", longest):
                break
            answer = worker.run(task, settings.seconds)
            if not isinstance(answer, Result):
                board.post("links", rank.index, answer)
                answer = Result("passed")
            board.post(f"result/{name}", rank.index, asdict(answer))
        board.order("over", longest)  # a worker that left early would break its peers' last call
    board.post("left", rank.index, True)
