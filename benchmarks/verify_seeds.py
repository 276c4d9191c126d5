"""Looks for false alarms: `verify` on each kind of layout, over many seeds.

python -m benchmarks.verify_seeds [--seeds N] [overrides]

It compares in fp32. With precision=bf16 or precision=fp16, it compares in that precision instead.
"""

import argparse
import sys
from dataclasses import replace
from functools import partial

from meshmoe.launch.rank import Rank
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.display import table
from meshmoe.trainer.engine.ranks import run_on_ranks
from meshmoe.trainer.parallel.world import init_distributed
from meshmoe.trainer.run.preflight import prepare_job
from meshmoe.trainer.verify.compare import compare
from meshmoe.trainer.verify.low_precision import compare_in_low_precision
from meshmoe.trainer.verify.precision import in_fp32
from meshmoe.trainer.verify.report import Report

LAYOUTS = [
    "parallel=ddp parallel.world_size=2",
    "parallel=zero1 parallel.world_size=3 train.micro_batch_size=4",
    "parallel=fsdp parallel.world_size=3",
    "parallel=hsdp",
    "parallel=ep2_fsdp parallel.world_size=4",
    "parallel=hsdp parallel.world_size=6 parallel.expert_parallel_size=3",
    "parallel=ep8_fsdp",
]


def _over_seeds(job: Job, seeds: int, rank: Rank) -> list[Report]:
    jobs = [replace(job, config=replace(job.config, seed=seed)) for seed in range(seeds)]
    with init_distributed(rank, job.device_type, job.config.parallel.timeout_seconds) as device:
        check = compare if job.lowest_precision == "fp32" else compare_in_low_precision
        return [check(job, device) for job in jobs]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for train.py")
    parser.add_argument("--seeds", type=int, default=30)
    args = parser.parse_intermixed_args()
    rows = [["alarms", "worst loss difference", "worst gradient, of its bound", "layout"]]
    alarms = 0
    for layout in LAYOUTS:
        job = prepare_job(App("verify", [*layout.split(), *args.overrides]).config())
        job = job if job.config.precision != "auto" else in_fp32(job)
        reports = run_on_ranks(partial(_over_seeds, job, args.seeds), job)
        failed = sum(not report.passed for report in reports)
        loss = max(report.worst("loss").difference for report in reports)
        gradient = max(report.worst("gradient").ratio for report in reports)
        rows.append([f"{failed}/{args.seeds}", f"{loss:.1e}", f"{gradient:.4f}", layout])
        alarms += failed
    print(*table(rows, "rrrl"), sep="\n")
    return 1 if alarms else 0


if __name__ == "__main__":
    sys.exit(main())
