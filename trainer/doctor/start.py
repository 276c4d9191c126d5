"""Starts the doctor's ranks: as threads of this process, or as the ranks of torchrun or srun.

Failures here are reported directly, and not as a training run reports them. That path waits for
every rank, and the doctor has to work when some are missing.
"""

import contextlib
import logging
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.rank import LaunchError, Rank
from meshmoe.launch.torchrun import exit_with_torchrun
from meshmoe.trainer.checks.requirements import hardware
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError

if TYPE_CHECKING:  # these import torch, which help and most errors do not need
    from meshmoe.trainer.doctor.agent import Settings
    from meshmoe.trainer.doctor.store import StoreLocation

logger = logging.getLogger(__name__)

_CPU_RANKS = 2  # the fewest that can test collectives


def run_doctor(config: RunConfig, timeout: float, json_path: Path | None) -> int:
    """Run all checks and return the exit status. A failed check fails only rank 0."""
    from meshmoe.trainer.doctor.agent import Settings
    from meshmoe.trainer.doctor.coordinator import Coordinator
    from meshmoe.trainer.doctor.store import open_store

    device_type, gpus, precision = hardware(config)
    settings = Settings(device_type, precision, timeout)
    launched = rank_from_environment()
    world_size = _world_size(config, launched, gpus)
    exit_with_torchrun()
    rendezvous, _store = open_store(launched)  # the store lives as long as this reference
    if launched is not None and launched.index != 0:
        return _run_rank(launched, rendezvous, settings)

    if launched is None:
        address = rendezvous.address
        ranks = [Rank(index, world_size, index, world_size, address) for index in range(world_size)]
    else:
        ranks = [launched]
    for rank in ranks:  # a rank only waits for its worker process, so a thread is enough
        threading.Thread(target=_run_rank, args=(rank, rendezvous, settings), daemon=True).start()
    try:
        return 0 if Coordinator(ranks[0], rendezvous, settings, json_path).run() else 1
    except UserError as error:
        logger.error("%s", error)
        return 1


def _world_size(config: RunConfig, launched: Rank | None, gpus: int | None) -> int:
    requested = config.parallel.world_size
    if launched is not None:
        if requested not in ("auto", launched.world_size):
            raise UserError(
                f"parallel.world_size={requested}, but the launcher started "
                f"{launched.world_size} ranks. Leave it at auto."
            )
        return launched.world_size
    if requested == "auto":
        return gpus or _CPU_RANKS
    if gpus and requested > gpus:
        raise UserError(
            f"parallel.world_size={requested} needs a GPU each, and {gpus} are visible."
        )
    return requested


def _run_rank(rank: Rank, rendezvous: "StoreLocation", settings: "Settings") -> int:
    """Run the checks that rank 0 assigns to this rank, and return an exit status."""
    from torch.distributed import DistError

    from meshmoe.trainer.doctor.agent import run_agent

    try:
        run_agent(rank, rendezvous, settings)
    except LaunchError as error:
        message = str(error)
    except DistError:
        host, port = rendezvous.address
        message = f"rank {rank.index} cannot reach rank 0 at {host}:{port}."
    else:
        return 0
    with contextlib.suppress(ValueError):  # stderr is closed if the process is already exiting
        logger.error(message)
    return 1
