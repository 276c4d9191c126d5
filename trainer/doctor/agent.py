"""The doctor's agent, which runs on every rank: it runs the assigned checks and posts results.

An agent only hands tasks to its `Worker`. It never creates a CUDA context or joins a process group,
so it can report whatever happens to those.
"""

import socket
from dataclasses import asdict, dataclass
from functools import partial

from meshmoe.launch.rank import LaunchError, Rank
from meshmoe.models.config.fields import DeviceType, Precision
from meshmoe.trainer.checks.devices import device_name, device_of
from meshmoe.trainer.checks.result import Result
from meshmoe.trainer.checks.worker import SECONDS_TO_START, Task, Worker
from meshmoe.trainer.doctor import collectives, suite
from meshmoe.trainer.doctor.store import StoreClient, StoreLocation

JOIN, LINKS = "collective/join", "collective/links"
_SECONDS_TO_COMPILE = 90.0


@dataclass(frozen=True)
class Settings:
    """What to check on, and how long to wait. Rank 0's settings hold for all ranks."""

    device_type: DeviceType
    precision: Precision
    seconds: float  # for a rank to appear, and for one check

    @property
    def result_timeout(self) -> float:
        """Seconds for a rank to post its next result. Its worker may have to start and compile."""
        return self.seconds + SECONDS_TO_START + _SECONDS_TO_COMPILE + 10


def collective_tasks(
    rank: Rank, location: StoreLocation, settings: Settings, node_size: int
) -> dict[str, Task]:
    """Return the tasks that all ranks run together, by name and in order.

    A crash ends the process group and all later tasks, so ring attention's kernels come last.
    """
    precision, ranks, seconds = settings.precision, rank.world_size, settings.result_timeout
    if ranks == 1:
        return {}
    tasks: dict[str, Task] = {
        JOIN: partial(collectives.join, rank, *location, seconds),
        "collective/gloo": partial(collectives.check_host_group, seconds),
    }
    for kind in collectives.COLLECTIVES:
        tasks[f"collective/{kind}"] = partial(collectives.check_collective, kind, precision)
    # The next rank, and the same local rank on the next node, which exercises every rank's NIC.
    strides = (1, node_size) if 1 < node_size < ranks else (1,)
    tasks[LINKS] = partial(collectives.time_links, strides)
    return tasks | suite.ring_checks(settings.device_type, precision, ranks)


def run_agent(rank: Rank, location: StoreLocation, local_settings: Settings) -> None:
    """Announce this rank, run the checks that rank 0 assigns to it, and post each result."""
    store = StoreClient(location, local_settings.seconds)
    device = device_of(rank, local_settings.device_type)
    about = {
        "host": socket.gethostname(),
        "node": rank.index - rank.local_index,
        "device_type": local_settings.device_type,
        "device": device_name(device.type, device.index),
    }
    store.post("present", rank.index, about)
    wait = 2 * local_settings.seconds
    assignment = store.receive("assignment", wait)
    if assignment is None:
        raise LaunchError(f"rank {rank.index} has not heard from rank 0 in {wait:g} s.")
    settings, names = Settings(**assignment["settings"]), assignment["checks"].get(str(rank.index))
    if names is None:  # this rank announced itself too late
        return
    checks, _ = suite.kernel_checks(settings.device_type, settings.precision)
    with Worker(rank, settings.device_type) as worker:
        for name in names:
            result = Result("failed", message="rank 0's node can run this kernel, and this cannot")
            if name in checks:
                seconds = settings.seconds
                if checks[name].kernel.startswith(("compiled", "triton")):
                    seconds += _SECONDS_TO_COMPILE
                result = worker.run(checks[name], seconds)
            store.post(f"result/{name}", rank.index, asdict(result))
        timeout = settings.result_timeout * len(checks)
        tasks = collective_tasks(rank, location, settings, assignment["node_size"])
        for name, task in tasks.items():
            if not store.receive(f"go/{name}", timeout):
                break
            answer = worker.run(task, settings.seconds)
            if not isinstance(answer, Result):  # the links' times
                store.post("links", rank.index, answer)
                answer = Result("passed")
            store.post(f"result/{name}", rank.index, asdict(answer))
        # A worker that exited early would break its peers' last collective.
        store.receive("finished", timeout)
    store.post("exited", rank.index, True)
