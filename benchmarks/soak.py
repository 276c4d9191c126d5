"""Kills a run at random moments, and checks that it ends bit for bit as an uninterrupted run.

python -m benchmarks.soak [--kills N] [--seed N] [--s3] [overrides]
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.runs import ROOT, Rows, read_metrics
from meshmoe.trainer.checkpoint.history import CHECKPOINTS, saved_steps
from meshmoe.trainer.checkpoint.writing import UNFINISHED
from meshmoe.trainer.metrics.folder import METRICS
from meshmoe.trainer.stores import MARKER, Location, children, locate

RECIPE = (
    "parallel=ep2_fsdp router=sigmoid_bias model.moe.router.jitter=0.01 train.log_every=1 "
    "eval.every=10 eval.batches=1 checkpoint.every=2 checkpoint.keep=2"
)
_STEPS_PER_KILL, _SECONDS_TO_START = 6, 120
_MOMENTS = {"start-up": 1, "any step": 5, "a save": 4}


def deterministic_metrics(rows: Rows) -> Rows:
    """Drop the metrics that vary between runs: speed, memory, and the last step's load table."""
    varying = "tokens_per_second", "mfu", "peak_memory_bytes", "expert_load"
    return [{key: value for key, value in row.items() if key not in varying} for row in rows]


def rank_processes(parent: int) -> list[psutil.Process]:
    """Return the ranks of a CPU run on Linux, in order: the children of its fork server."""
    ranks = (rank for server in psutil.Process(parent).children() for rank in server.children())
    return sorted(ranks, key=lambda rank: (rank.pid < parent, rank.pid))  # pids wrap around


def _saving(folder: Location) -> bool:
    if isinstance(folder, Path):
        return any((folder / CHECKPOINTS).glob(f"{UNFINISHED}*"))
    return any(key.endswith(MARKER) for key in folder.fs.find((folder / CHECKPOINTS).path))


def _kill_once(command: list[str], folder: Location, log: Path, rng: random.Random) -> str:
    """Start the run, kill one of its processes at a random moment, and say which and when."""
    (moment,) = rng.choices(list(_MOMENTS), list(_MOMENTS.values()))
    with log.open("w") as out:
        process = subprocess.Popen(command, stdout=out, stderr=subprocess.STDOUT)
    deadline = time.monotonic() + _SECONDS_TO_START

    def require_alive() -> None:
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            sys.exit(f"FAILED: the run ended or stalled by itself:\n{log.read_text()}")

    # Where saves are slow, a run that is always killed in its first has nothing to resume.
    awaited = rng.choice(["\nstep ", "\nsaved "])
    while moment != "start-up" and awaited not in log.read_text():
        require_alive()
        time.sleep(0.02)
    time.sleep(rng.uniform(0, 8 if moment == "start-up" else 0.6))
    while moment == "a save" and not _saving(folder):
        require_alive()
        time.sleep(0.002)
    time.sleep(rng.uniform(0, 0.02))
    require_alive()
    victim = rng.choice([psutil.Process(process.pid), *rank_processes(process.pid)])
    saving = _saving(folder)
    with contextlib.suppress(psutil.NoSuchProcess):
        victim.kill()
    process.wait(_SECONDS_TO_START)  # the next start does not wait for a dead parent's ranks
    if "damaged" in log.read_text():
        sys.exit(f"FAILED: a kill left a damaged checkpoint:\n{log.read_text()}")
    whom = "the parent" if victim.pid == process.pid else "a rank"
    if saving:
        return f"{whom}, in a save"
    return f"{whom}, in start-up" if moment == "start-up" else f"{whom}, in a step"


def _final_checksums(folder: Location) -> list[object]:
    manifest = next(iter(saved_steps(folder).values())) / "manifest.json"
    files = json.loads(manifest.read_text())["files"]
    return [files[name] for name in sorted(files) if name.endswith(".safetensors")]


def _in_a_bucket(stack: contextlib.ExitStack) -> Location:
    """Start an S3 server on loopback, point every client at it, and return a folder there."""
    from tests.s3 import server

    os.environ.update(server.environment(stack.enter_context(server.s3_server())))
    return locate("s3://bucket/killed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for train.py")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="for the moments and the victims")
    parser.add_argument("--s3", action="store_true", help="in a bucket. It needs SeaweedFS's weed")
    args = parser.parse_intermixed_args()
    rng, steps = random.Random(args.seed), 40 + _STEPS_PER_KILL * args.kills
    train = [sys.executable, str(ROOT / "train.py"), *RECIPE.split(), f"train.steps={steps}"]
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        killed = _in_a_bucket(stack) if args.s3 else Path(scratch, "killed")
        folders = killed, (uninterrupted := Path(scratch, "unbroken"))
        commands = [[*train, *args.overrides, f"run_dir={folder}"] for folder in folders]
        kills: Counter[str] = Counter()
        for number in range(1, args.kills + 1):
            what = _kill_once(commands[0], killed, Path(scratch, f"{number}.log"), rng)
            kills[what] += 1
            print(
                f"kill {number}: {what}; at step {max(saved_steps(killed), default=0)}", flush=True
            )
        for command in commands:
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        rows = list(map(json.loads, (killed / METRICS).read_bytes().splitlines()))
        checks = {
            f"each of {steps} steps once": [r["step"] for r in rows] == list(range(1, steps + 1)),
            "the same metrics": deterministic_metrics(rows)
            == deterministic_metrics(read_metrics(uninterrupted)),
            "the same weights and optimizer": _final_checksums(killed)
            == _final_checksums(uninterrupted),
            "nothing left over": len(children(killed / CHECKPOINTS)) == 2,
        }
    print(*(f"{count:>3} x {what}" for what, count in sorted(kills.items())), sep="\n")
    print(*(f"{'ok' if held else 'FAILED':<7}{what}" for what, held in checks.items()), sep="\n")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
