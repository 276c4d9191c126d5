"""Checks that a store which throttles, fails or vanishes during a save costs no checkpoint.

python -m benchmarks.outage [--seconds 60]

It needs SeaweedFS's `weed` on the path. A run of each kind goes on at the same time.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.runs import ROOT
from tests.s3 import server
from tests.s3.proxy import FAIL, THROTTLE, VANISH, Proxy

_STEPS = 8
_RUN = "train.log_every=1", "checkpoint.every=2", "checkpoint.keep=null", "eval.every=0"


def survives(endpoint: str, seconds: float, fault: str, start: str) -> bool:
    """Train while every request meets the fault, once the second save has sent `start`."""
    began: list[float] = []

    def during_the_outage(method: str, path: str) -> str | None:
        if not began and method == "PUT" and f"step-000004/{start}" in path:
            began.append(time.monotonic())
            return None
        return fault if began and time.monotonic() < began[0] + seconds else None

    with Proxy(endpoint) as proxy:
        proxy.fault = during_the_outage
        command = [sys.executable, "train.py", *_RUN, f"train.steps={_STEPS}"]
        done = subprocess.run(
            [*command, f"run_dir=s3://bucket/{fault}"],
            cwd=ROOT,
            env=os.environ | server.environment(proxy.endpoint),
            stdout=subprocess.DEVNULL,
        )
    store = server.client(endpoint)
    saved = len(store.glob(f"bucket/{fault}/checkpoints/*/manifest.json"))
    rows = store.cat_file(f"bucket/{fault}/metrics.jsonl").splitlines() if saved else []
    logged = [json.loads(row)["step"] for row in rows] == list(range(1, _STEPS + 1))
    passed = bool(began) and done.returncode == 0 and saved == _STEPS // 2 and logged
    print(f"{'ok' if passed else 'FAILED':<7}{fault}: {saved} of {_STEPS // 2} checkpoints")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of the outage (default: 60)")
    seconds = parser.parse_args().seconds
    with server.s3_server() as endpoint, ThreadPoolExecutor() as pool:
        # The request after each of these is an upload, a deletion and a listing.
        starts = ".unfinished", "manifest", "rank"
        check = partial(survives, endpoint, seconds)
        results = list(pool.map(check, (THROTTLE, FAIL, VANISH), starts))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
