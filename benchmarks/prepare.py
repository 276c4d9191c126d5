"""Times `meshmoe prepare` against `datasets.map`, and measures its memory at two input sizes.

python -m benchmarks.prepare [--megabytes 100] [--rounds 3] [--tokenizer NAME]
python -m benchmarks.prepare --images 5000    # photos, and a tenth as many, with no peer
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from meshmoe.launch.cpu import usable_cores
from meshmoe.trainer.data.prepared import open_prepared

_DOCUMENT_CHARACTERS = 4000


def _documents() -> Iterator[str]:
    """Yield varied text that every installation has: the sources of its Python packages."""
    for file in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        text = file.read_text(errors="replace")
        for first in range(0, len(text), _DOCUMENT_CHARACTERS):
            if (chunk := text[first : first + _DOCUMENT_CHARACTERS]).strip():
                yield chunk


def _write_input(path: Path, size: float) -> None:
    with path.open("w") as file:
        while True:
            for text in _documents():
                size -= file.write(json.dumps({"text": text}) + "\n")
                if size <= 0:
                    return


def _write_photos(folder: Path, count: int) -> None:
    """Write JPEG files whose areas differ 16 times, and a question on each in two files of rows."""
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        scale = 1 + number % 4
        coarse = Image.fromarray(rng.integers(0, 256, (30 * scale, 40 * scale, 3), np.uint8))
        coarse.resize((320 * scale, 240 * scale)).save(folder / f"{number}.jpg")
        row = {"image": f"{number}.jpg", "prompt": "What is this?", "completion": "Noise."}
        rows.append(json.dumps(row) + "\n")
    for length in (count // 10, count):
        (folder / f"{length}.jsonl").write_text("".join(rows[:length]))


def _scale_images(folder: Path, count: int, rounds: int) -> None:
    """Alternate between `count` images and a tenth of them, and print the medians."""
    _write_photos(folder, count)
    flags = "--tokenizer", "bytes", "--add-image-tokens", "--out", folder / "out"
    results: dict[int, list[tuple[float, int, float]]] = {count // 10: [], count: []}
    for _ in range(rounds):
        for length, measured in results.items():
            before = _children_cpu_seconds()
            seconds, peak = _measure("-m", "meshmoe", "prepare", folder / f"{length}.jsonl", *flags)
            measured.append((seconds, peak, _children_cpu_seconds() - before))
            shutil.rmtree(folder / "out")
    for length, measured in results.items():
        size = sum((folder / f"{number}.jpg").stat().st_size for number in range(length))
        taken, memory, cpu = (statistics.median(column) for column in zip(*measured, strict=True))
        print(
            f"{length:,} images, {size / 1e6:.0f} MB: {taken:.1f} s ({cpu:.1f} s of CPU) "
            f"in {memory / 1e6:.0f} MB"
        )


def _children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _measure(*arguments: object) -> tuple[float, int]:
    """Run Python, and return its seconds and the peak resident bytes of its process tree."""
    started, peak = time.monotonic(), 0
    with psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as parent:
        while parent.poll() is None:
            try:
                tree = [parent, *parent.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in tree))
            except psutil.Error:
                pass
            time.sleep(0.25)
    if parent.returncode:
        sys.exit(parent.returncode)
    return time.monotonic() - started, peak


def _peer(name: str, source: str, out: str, processes: int) -> None:
    """Tokenise with `datasets.map`, and save the tokens and the seconds of that call alone."""
    import datasets
    import pyarrow.compute
    import transformers

    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    end = [tokenizer.eos_token_id]

    def tokenise(rows: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        encoded = tokenizer(rows["text"], return_attention_mask=False, split_special_tokens=True)
        return {"ids": [ids + end for ids in encoded["input_ids"]]}

    rows = datasets.Dataset.from_json(source, cache_dir=f"{out}.cache")
    workers = processes if processes > 1 else None  # a single process tokenises on threads
    started = time.monotonic()
    rows = rows.map(tokenise, batched=True, num_proc=workers, remove_columns=["text"])
    seconds = time.monotonic() - started
    np.savez(out, seconds=seconds, ids=pyarrow.compute.list_flatten(rows.data["ids"]).to_numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--images", type=int, help="measure this many images instead of text")
    parser.add_argument("--peer", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        return _peer(args.tokenizer, args.peer[0], args.peer[1], int(args.peer[2]))
    os.environ.pop("TOKENIZERS_PARALLELISM", None)
    with tempfile.TemporaryDirectory() as scratch:
        if args.images:
            _scale_images(Path(scratch), args.images, args.rounds)
        else:
            _compare(Path(scratch), args.tokenizer, args.megabytes, args.rounds)
    return None


def _compare(folder: Path, tokenizer: str, megabytes: float, rounds: int) -> None:
    """Alternate the two tools for some rounds, and check that their tokens are equal."""

    def ours(source: Path, out: Path) -> tuple[float, int]:
        return _measure("-m", "meshmoe", "prepare", source, "--tokenizer", tokenizer, "--out", out)

    full, tenth = folder / "full.jsonl", folder / "tenth.jsonl"
    _write_input(full, megabytes * 1e6)
    _write_input(tenth, megabytes * 1e5)
    small, large, ratios = ours(tenth, folder / "tenth"), [], []
    for round_index in range(rounds):
        out = folder / f"ours-{round_index}"
        large.append(ours(full, out))
        tokens, maps = open_prepared("ours", out), []
        line = f"meshmoe prepare {large[-1][0]:.1f} s, {len(tokens):,} tokens"
        for processes in sorted({1, usable_cores()}):
            saved = folder / f"peer-{round_index}-{processes}.npz"
            peer = "--tokenizer", tokenizer, "--peer", full, saved, processes
            seconds, _ = _measure("-m", "benchmarks.prepare", *peer)
            with np.load(saved) as theirs:
                same = np.array_equal(theirs["ids"], tokens.ids(0, len(tokens)))
                maps.append(float(theirs["seconds"]))
            line += f"; {processes} x map {maps[-1]:.1f} s (its script {seconds:.1f} s), "
            line += "the same tokens" if same else "OTHER TOKENS"
        ratios.append(min(maps) / large[-1][0])
        print(line, flush=True)
    print(f"our full command is {statistics.median(ratios):.2f} times as fast as the best map")
    taken, peak = (statistics.median(column) for column in zip(*large, strict=True))
    print(f"{megabytes / 10:g} MB: {small[0]:.1f} s in {small[1] / 1e6:.0f} MB")
    print(f"{megabytes:g} MB: {taken:.1f} s in {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
