"""Runs Python, and every Python process that it starts, on pretended GPUs."""

import argparse
import os
import sys

from tests.pretend.machine import CARDS, Machine


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.pretend",
        usage="%(prog)s [options] (SCRIPT | -m MODULE | -c CODE) [ARGUMENTS ...]",
        description=__doc__,
    )
    parser.add_argument("--gpus", type=int, default=1, help="how many (default: 1)")
    parser.add_argument("--arch", choices=CARDS, default="sm90", help="(default: sm90)")
    parser.add_argument(
        "--list-syncs",
        action="store_true",
        help="print where the host waits for a GPU, and fail on none",
    )
    for name in ("-m", "-c", "script"):
        parser.add_argument(name, nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.m:
        command = ["-m", *args.m]
    elif args.c:
        command = ["-c", *args.c]
    else:
        command = args.script
    if not command:
        parser.error("give a script, or -m and a module")
    if not 1 <= args.gpus <= 64:
        parser.error("--gpus must be from 1 to 64")
    machine = Machine(args.gpus, args.arch, any_sync=args.list_syncs, list_syncs=args.list_syncs)
    os.execve(sys.executable, [sys.executable, *command], machine.environment())


main()
