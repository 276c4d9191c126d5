"""Models a step of Qwen3-30B-A3B on 8 H100s. Nothing is measured, and it needs no GPU.

python -m benchmarks.h100_model [--json FILE] [OVERRIDE ...]
"""

import argparse
import json
import os
import sys
from pathlib import Path

from meshmoe.trainer.errors import UserError
from tests.pretend.machine import VARIABLE, Machine, machine

H100S = Machine(gpus=8, arch="sm90", multiprocessors=132, backing="meta", any_sync=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.h100_model", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    parser.add_argument("overrides", nargs="*", help="as train.py takes them")
    args = parser.parse_intermixed_args()
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    if VARIABLE not in os.environ or machine() != H100S:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], H100S.environment())
    from benchmarks.h100_model.model import breakdown, figures, modelled_job
    from benchmarks.h100_model.trace import trace

    try:
        job = modelled_job(args.overrides)
    except UserError as error:
        sys.exit(f"error: {error}")
    parts = trace(job)
    result = figures(job, parts)
    print(breakdown(parts))
    print(
        f"\nmodelled: {result['tflops']:.0f} TFLOP/s a GPU, {result['step_seconds']} s and "
        f"{result['host_syncs']:,} host synchronisations a step; {result['launches']} launches and "
        f"{result['bytes'] / 1e9:.1f} GB of memory-bound work a layer and micro-batch"
    )
    if args.json:
        args.json.write_text(json.dumps(result | {"modelled": True}, indent=2) + "\n")


if __name__ == "__main__":
    main()
