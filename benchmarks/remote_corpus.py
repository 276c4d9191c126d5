"""Measures training from a bucket that answers late, beside training from a folder.

python -m benchmarks.remote_corpus [--megabytes 64] [--steps 48] [--rounds 2] [OVERRIDE ...]

It needs SeaweedFS's `weed` on the path. The corpus is read in two ways: with a cache that it fits
in, and with one that it does not, as a corpus of terabytes is. The store and the proxy that delays
it run on this machine, so they take CPU time from a run that uses every core.
"""

import argparse
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.runs import ROOT, python, run_module

_WARMUP_FRACTION = 0.25  # of the steps, which the speed leaves out
_SMALLEST_CACHE = 1 << 24


def _train(overrides: list[str]) -> None:
    """Train in this process, and print when each step ended and how long it waited for data."""
    from meshmoe.trainer.cli.main import main
    from meshmoe.trainer.engine import loop

    waited, steps = 0.0, []

    def timed(name: str) -> Any:
        method = getattr(Future, name)

        def call(future: Future, *args: Any) -> Any:
            nonlocal waited
            started = time.perf_counter()
            try:
                return method(future, *args)
            finally:
                if sys._getframe(1).f_code.co_name in ("prefetch", "_cast"):  # the loop's waits
                    waited += time.perf_counter() - started

        return mock.patch.object(Future, name, call)

    def note_step() -> None:
        cpu = resource.getrusage(resource.RUSAGE_SELF)
        running, queued, _ = map(int, Path("/proc/thread-self/schedstat").read_text().split())
        other_cpu = cpu.ru_utime + cpu.ru_stime - time.thread_time()
        steps.append((time.time(), waited, other_cpu, running / 1e9, queued / 1e9))

    with timed("result"), timed("exception"), mock.patch.object(loop, "note_step", note_step):
        if status := main(["train", *overrides]):
            sys.exit(status)
    print(json.dumps(steps))


def _measure(overrides: list[str], proxy: Any) -> dict[str, float]:
    """Run once, and return its figures by their headings."""
    arrivals: list[float] = []
    proxy.requests.clear()
    proxy.fault = lambda method, path: arrivals.append(time.time())
    with tempfile.TemporaryDirectory() as folder:
        started = time.time()
        steps = run_module("benchmarks.remote_corpus", "--train", *overrides, f"run_dir={folder}")
    warm = int(_WARMUP_FRACTION * len(steps))
    seconds, waited, cpu, running, queued = (
        last - first for first, last in zip(steps[warm], steps[-1], strict=True)
    )
    count, early = len(steps) - 1 - warm, sum(arrival < steps[0][0] for arrival in arrivals)
    return {
        "steps/s": count / seconds,
        "% waiting": 100 * waited / seconds,
        "% blocked": 100 * (1 - (running + queued) / seconds),  # on data or the GIL
        "% queued": 100 * queued / seconds,  # for a core
        "other CPU ms/step": 1000 * cpu / count,  # of all threads but the one that trains
        "requests/step": sum(arrival > steps[warm][0] for arrival in arrivals) / count,
        "s to step 1": steps[0][0] - started,
        "MB to step 1": sum(request.received for request in proxy.requests[:early]) / 1e6,
        "MB in all": sum(request.received for request in proxy.requests) / 1e6,
    }


def _prepare(folder: Path, megabytes: int) -> Path:
    """Prepare a corpus of that size, in shards of 8 MB."""
    text = (ROOT / "LICENSE").read_text()
    rows = (json.dumps({"text": f"{n} {text}"}) for n in range(megabytes * 10**6 // 2 // len(text)))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    flags = "--tokenizer=bytes", "--shard-tokens=4000000", f"--out={folder / 'corpus'}"
    python("-m", "meshmoe", "prepare", str(folder / "rows.jsonl"), *flags)
    return folder / "corpus"


def _report(results: dict[str, list[dict[str, float]]]) -> None:
    """Print the median of each figure, and each round's speed relative to the folder's."""
    from meshmoe.trainer.display import table

    rows = [["corpus", *results["folder"][0], "% of the folder's speed"]]
    for name, runs in results.items():
        medians = (statistics.median(run[key] for run in runs) for key in runs[0])
        pairs = zip(runs, results["folder"], strict=True)
        speeds = ", ".join(f"{100 * run['steps/s'] / local['steps/s']:.0f}" for run, local in pairs)
        rows.append([name, *(f"{value:.2f}" for value in medians), speeds])
    print("\n".join(table(rows, "l" + "r" * (len(rows[0]) - 1))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for a run of one rank")
    parser.add_argument("--megabytes", type=int, default=64, help="of tokens")
    parser.add_argument("--delay", type=float, default=0.05, help="seconds added to each request")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        _train(args.overrides)
        return
    from tests.s3 import server
    from tests.s3.proxy import Proxy

    with (
        tempfile.TemporaryDirectory() as scratch,
        server.s3_server() as endpoint,
        Proxy(endpoint) as proxy,
    ):
        corpus = _prepare(Path(scratch), args.megabytes)
        server.client(endpoint).put(str(corpus), "bucket/corpus", recursive=True)
        os.environ.update(server.environment(proxy.endpoint))
        proxy.delay, bucket = args.delay, "data.path=s3://bucket/corpus"
        common = ["data=tokens", f"train.steps={args.steps}", "eval.every=0", *args.overrides]
        settings = {
            "folder": [f"data.path={corpus}"],
            "bucket, fits the cache": [bucket],
            "bucket, larger than it": [bucket, f"data.cache_bytes={_SMALLEST_CACHE}"],
        }
        results: dict[str, list[dict[str, float]]] = {name: [] for name in settings}
        for _ in range(args.rounds):
            for name, overrides in settings.items():
                results[name].append(_measure([*common, *overrides], proxy))
    _report(results)


if __name__ == "__main__":
    main()
