"""`meshmoe doctor`: check and time kernels and collectives, here or in a SLURM job."""

import os
from collections.abc import Sequence
from pathlib import Path

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.trainer.arguments import Parser, at_least, local_path
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.doctor.start import run_doctor
from meshmoe.trainer.errors import UserError, listed

_OVERRIDES = "device=", "precision=", "parallel.world_size=", "hydra/launcher=", "hydra.launcher."


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_intermixed_args(list(argv))
    for override in args.overrides:
        if not override.lstrip("+").startswith(_OVERRIDES):
            raise UserError(
                f"{override} has no effect on the doctor, which takes {listed(_OVERRIDES)}*. "
                "To check a run's config, use `meshmoe verify`."
            )
    # Under a launcher only rank 0 writes the file, and other nodes need not have its folder.
    if args.json is not None and rank_from_environment() is None:
        _require_writable(args.json)
    app = App("doctor", args.overrides, launches=True)
    if (slurm := app.slurm_config()) is not None:
        from meshmoe.trainer.sweep.doctor_job import submit_doctor

        return submit_doctor(app.config(), slurm, args.timeout, args.json)
    return run_doctor(app.config(), args.timeout, args.json)


def _parser() -> Parser:
    parser = Parser(
        prog="meshmoe doctor",
        description="Check and time this machine's kernels and collectives.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help=f"any of {listed(_OVERRIDES)}*")
    add("--json", type=local_path, metavar="FILE", help="also write the results here")
    add(
        "--timeout",
        type=at_least(1.0),
        default=90.0,
        metavar="SECONDS",
        help="for a rank to appear, and for one check (default: 90)",
    )
    return parser


def _require_writable(path: Path) -> None:
    if not os.access(path.absolute().parent, os.W_OK):
        raise UserError(f"--json: cannot write {path}: its folder is missing or read-only.")
