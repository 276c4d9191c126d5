"""Check and time meshmoe on this machine's GPU, within a time limit, and write one report.

This process imports only the standard library, so that it can say what else is missing.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check import packages
from benchmarks.gpu_check.parts import NAMES, stages
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.runner import Part, Runner
from benchmarks.runs import ROOT

_SURVEY_FRACTION = 0.25  # of the time: a first import of torch from a network disk is slow
_SECONDS_TO_FINISH = 5.0


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/gpu-check"), help="default: runs/gpu-check")
    add("--wheels", type=Path, help="a folder of wheels to use without installing them")
    add("--minutes", type=float, default=8.0, help="for all parts together (default: 8)")
    add("--small", action="store_true", help="use the CPU's small sizes on a GPU too")
    add("--parts", type=lambda text: text.split(","), help=f"of {','.join(NAMES)} (default: all)")
    args = parser.parse_args()
    if unknown := [name for name in args.parts or [] if name not in NAMES]:
        parser.error(f"--parts has no '{unknown[0]}'. Choose from {', '.join(NAMES)}")
    if not 0.1 < args.minutes < float("inf"):
        parser.error("--minutes must be a number above 0.1")
    if args.wheels and not any(args.wheels.glob("*.whl")):
        parser.error(f"--wheels: {args.wheels} has no .whl file. `make gpu-wheels` fills a folder")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "report.md").write_text("")
    except OSError as error:
        parser.error(f"--out: cannot write to {args.out}: {error.strerror}")
    return args


def check(args: argparse.Namespace, scratch: Path, report: Report) -> None:
    """Survey the machine, and then run the chosen parts within the time limit."""
    seconds, out = 60 * args.minutes - _SECONDS_TO_FINISH, args.out.absolute()
    deadline, path = time.monotonic() + seconds, [str(ROOT)]
    if args.wheels:
        report.say(*packages.unpack(args.wheels, scratch / "wheels"))
        path.append(str(scratch / "wheels"))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [*path, os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",  # a part that is killed has still said how far it came
        "HF_HUB_OFFLINE": "1",
        # Kernels are chosen afresh, and a choice made on a busy GPU does not reach later runs.
        "XDG_CACHE_HOME": str(scratch / "cache"),
    }
    runner = Runner(out, environment, report.add)
    survey = Part("survey", ("-m", "benchmarks.gpu_check.packages", str(scratch / "survey.json")))
    if not runner.run_together([survey], _SURVEY_FRACTION * seconds):
        return
    machine = packages.Survey(**json.loads((scratch / "survey.json").read_text()))
    small = args.small or machine.gpu is None
    report.say(*machine.lines())
    if small:
        report.say("The sizes are small, so the speeds mean little.")
    runner.missing = set(machine.missing)
    runner.run_stages(stages(machine, out, args.parts or NAMES, small=small), deadline)


def main() -> int:
    args = _arguments()
    report = Report(args.out / "report.md")
    for number in (signal.SIGTERM, signal.SIGHUP):  # the parts do not get our signals
        signal.signal(number, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
            check(args, Path(folder), report)
    except KeyboardInterrupt:
        report.say("Interrupted.")
        return 128 + signal.SIGINT
    return 0 if report.finish() else 1


if __name__ == "__main__":
    sys.exit(main())
