"""Runs `verify` on many drawn layouts, on ranks that stay up from one to the next."""

import argparse
import itertools
import json
import logging
import os
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import pytest
import torch

from meshmoe.launch.cpu import share_cores, usable_cores
from meshmoe.launch.rank import Rank
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.run.commands import verify_on_rank
from meshmoe.trainer.run.preflight import prepare_job
from meshmoe.trainer.verify.report import Report
from tests.ranks import Ranks

Draw = Callable[[int, Path], Iterator[list[str]]]  # from a seed, and a folder for its files

_MAX_MEMORY_PERCENT = 75  # of the machine's. Above it the ranks restart, as they grow with use.


def _parse_arguments(description: str | None, count: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--count", type=int, default=count)
    add("--seed", type=int, default=0)
    add("--record", type=Path, help="append each verdict here, and skip what has passed before")
    add("--start", type=int, default=1, help="the first layout's number, to share out the work")
    add("overrides", nargs="*", help="added to every layout")
    return parser.parse_args()


def _passed_before(record: Path | None) -> set[str]:
    lines = record.read_text().splitlines() if record and record.exists() else []
    return {row["layout"] for row in map(json.loads, lines) if row["failure"] is None}


def _verify_quietly(job: Job, device: torch.device) -> Report:
    logging.disable(logging.INFO)
    return verify_on_rank(job, device, job.world_size)


def _failure(ranks: Ranks, overrides: list[str]) -> str | None:
    """Verify one layout, and return what went wrong, if anything."""
    try:
        job = prepare_job(App("verify", overrides).config())
        size, device = job.world_size, torch.device("cpu")
        report = ranks(size, _verify_quietly, job, device, timeout=600)[0]
    except (UserError, pytest.fail.Exception) as error:
        return str(error)
    # A tiny model may lose its gradient to FP8 even in one process, which is no layout's fault.
    report.findings = [one for one in report.findings if one.quantity != "rounding alone"]
    return None if report.passed else "\n".join(report.lines())


def verify_drawn(
    description: str | None, count: int, draw: Draw, cases: Callable[[list[str]], list[str]]
) -> int:
    """Run a script that verifies `count` layouts by default, and return its exit status."""
    args = _parse_arguments(description, count)
    os.environ["OMP_NUM_THREADS"] = "1"
    share_cores(Rank(local_size=usable_cores() + 1))  # the ranks inherit the scheduling
    folder, ranks = Path(tempfile.mkdtemp()), Ranks()
    done, failed, seen = _passed_before(args.record), 0, Counter[str]()
    try:
        numbered = enumerate(draw(args.seed, folder), 1)
        for number, layout in itertools.islice(numbered, args.start - 1, args.count):
            overrides = [*layout, *args.overrides]
            seen.update(covered := cases(overrides))
            if (key := " ".join(overrides).replace(str(folder), "")) in done:
                continue
            if psutil.virtual_memory().percent > _MAX_MEMORY_PERCENT:
                ranks.close()
                ranks = Ranks()
            failure = _failure(ranks, overrides)
            print(number, "FAILED:" if failure else "passed:", ", ".join(covered), flush=True)
            if failure:
                failed += 1
                print(failure, f"meshmoe verify {shlex.join(overrides)}", sep="\n", flush=True)
            if args.record:
                with args.record.open("a") as file:
                    print(json.dumps({"layout": key, "failure": failure}), file=file)
    except KeyboardInterrupt:
        return 130
    finally:
        if not failed:  # or the printed commands need its files
            shutil.rmtree(folder)
    ranks.close()
    total = args.count - args.start + 1
    print(f"{total - failed} of {total} passed. Layouts with each case: {dict(seen)}")
    return 1 if failed else 0
