"""`meshmoe doctor`"""

import contextlib
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.rank import LaunchError, Rank
from meshmoe.launch.torchrun import leave_with_torchrun
from meshmoe.trainer.checks.requirements import hardware
from meshmoe.trainer.cli.arguments import Parser, at_least, local_path
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError

if TYPE_CHECKING:  # they import torch, which help and most refusals do without
    from meshmoe.trainer.doctor.board import Place
    from meshmoe.trainer.doctor.examine import Settings

_KEYS = "device=", "precision=", "parallel.world_size=", "hydra/launcher=", "hydra.launcher."
_CPU_RANKS = 2  # the fewest that have collectives


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="meshmoe doctor",
        description="Check and time this machine's kernels and collectives.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help=f"any of {', '.join(_KEYS)}*")
    add("--json", type=local_path, metavar="FILE", help="also write the results here")
    add(
        "--timeout",
        type=at_least(1.0),
        default=90.0,
        metavar="SECONDS",
        help="for a rank to appear, and for one check (default: 90)",
    )
    args = parser.parse_intermixed_args(list(argv))
    for override in args.overrides:
        if not override.lstrip("+").startswith(_KEYS):
            raise UserError(
                f"{override} has no effect on the doctor, which takes {', '.join(_KEYS)}*. "
                "`meshmoe verify` checks a run's own config."
            )
    alone = rank_from_environment() is None  # of a launcher's ranks, only the first writes
    if alone and args.json is not None and not os.access(args.json.absolute().parent, os.W_OK):
        raise UserError(f"--json: cannot write {args.json}: its folder is missing or read-only.")
    app = App("doctor", args.overrides, trains=True)
    if (slurm := app.slurm(app.composed())) is not None:
        from meshmoe.trainer.cli.doctor_slurm import submit

        return submit(app.config(), slurm, args.timeout, args.json)
    return doctor(app.config(), args.timeout, args.json)


def doctor(config: RunConfig, seconds: float, path: Path | None) -> int:
    """Return the exit status. Under a launcher only rank 0 fails, after it has reported."""
    from meshmoe.trainer.doctor.board import open_place
    from meshmoe.trainer.doctor.conduct import Conductor
    from meshmoe.trainer.doctor.examine import Settings

    device_type, gpus, precision = hardware(config)
    settings, launched = Settings(device_type, precision, seconds), rank_from_environment()
    wish = config.parallel.world_size
    if launched is not None and wish not in ("auto", launched.world_size):
        raise UserError(
            f"parallel.world_size={wish}, but the launcher started {launched.world_size} ranks. "
            "Leave it at auto."
        )
    count = (gpus or _CPU_RANKS) if wish == "auto" else wish
    if launched is None and gpus and count > gpus:
        raise UserError(f"parallel.world_size={count} needs a GPU each, and {gpus} are visible.")
    leave_with_torchrun()
    place, _store = open_place(launched)
    if launched is not None and launched.index:
        return _follow(launched, place, settings)
    ranks = (
        [launched] if launched else [Rank(n, count, n, count, place.address) for n in range(count)]
    )
    for rank in ranks:  # they only wait for their workers, so a thread each will do
        threading.Thread(target=_follow, args=(rank, place, settings), daemon=True).start()
    try:
        return 0 if Conductor(ranks[0], place, settings, path).run() else 1
    except UserError as error:  # as in `_follow`, it must not wait for the other ranks
        print(f"error: {error}", file=sys.stderr)
        return 1


def _follow(rank: Rank, place: "Place", settings: "Settings") -> int:
    """A run's way to fail would wait for all ranks, and any of them may be absent."""
    from torch.distributed import DistError

    from meshmoe.trainer.doctor.examine import examine

    try:
        examine(rank, place, settings)
    except (DistError, LaunchError) as error:
        host, port = place.address
        message = f"rank {rank.index} cannot reach rank 0 at {host}:{port}."
        with contextlib.suppress(ValueError):  # the process is ending
            print(f"error: {error if isinstance(error, LaunchError) else message}", file=sys.stderr)
        return 1
    return 0
