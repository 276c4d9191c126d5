"""Measures the cost of reading data: the time of the checksums, and the memory of tokenising.

python -m benchmarks.reading TEXT_FILE [--tokenizer NAME] [--megabytes 30 300]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.runs import read_metrics
from meshmoe.trainer.data.arrays import DiskArray
from meshmoe.trainer.data.prepared import open_prepared
from meshmoe.trainer.data.samples import Windows
from meshmoe.trainer.data.tokens import Tokens

_BATCH, _LENGTH, _STEPS = 24, 128, 500  # the default run's batch


def _meshmoe(*arguments: str) -> int:
    """Run a command, and return its peak resident bytes."""
    command = [sys.executable, "-m", "meshmoe", *arguments]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return 1024 * usage.ru_maxrss


def _seconds_to_read(tokens: Tokens) -> float:
    """Return the median time to read one batch."""
    samples, times = Windows(tokens, range(len(tokens)), _LENGTH), []
    for step in range(_STEPS):
        started = time.perf_counter()
        samples.draw(np.arange(_BATCH) + step * _BATCH, 0, 256)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _checksums(text: str) -> None:
    """Print the time to read a batch with and without checksums, relative to a step."""
    Path("rows.jsonl").write_text(f"{json.dumps({'text': text})}\n" * (10**8 // len(text)))
    _meshmoe("prepare", "rows.jsonl", "--tokenizer=bytes", "--out=corpus")
    _meshmoe("train", "data=tokens", "data.path=corpus", "run_dir=run", "train.steps=50")
    step = _BATCH * _LENGTH / max(row["tokens_per_second"] for row in read_metrics("run"))
    checked = open_prepared("corpus", Path("corpus"))
    unchecked_parts = [
        part._replace(ids=replace(part.ids, checksums=None))
        for part in checked.parts
        if isinstance(part.ids, DiskArray)
    ]
    verified, unverified = (
        _seconds_to_read(checked),
        _seconds_to_read(Tokens("corpus", unchecked_parts)),
    )
    print(
        f"== a batch is read in {verified * 1e3:.2f} ms, and in {unverified * 1e3:.2f} ms "
        f"unchecked. The checksums are {(verified - unverified) / step:.2%} of a step of "
        f"{step * 1e3:.0f} ms."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=int, nargs="*", default=[30, 300])
    args = parser.parse_args()
    text = args.text.read_text()[:1_000_000]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["XDG_CACHE_HOME"] = scratch
        _checksums(text)
        for size in args.megabytes:
            with Path("text.txt").open("w") as file:
                file.writelines(text for _ in range(size * 10**6 // len(text)))
            small = "train.steps=2", "train.global_batch_size=2", "model.hidden_size=16"
            data = "data=text", "data.path=text.txt", f"data.tokenizer={args.tokenizer}"
            started, peak = time.monotonic(), _meshmoe("train", *small, *data)
            print(f"== {size} MB of text: {peak / 1e6:.0f} MB, {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
