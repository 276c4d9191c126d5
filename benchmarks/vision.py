"""Measures training with images on CPU ranks: the encoder's balance, its gain, and transformers.

python -m benchmarks.vision [--rows A,B] [--rounds N] [--sizes-by-image] [overrides]

Each conversation has four images, and text that fills its sequence. One in four has large images,
and the rest have small ones, down to a sixteenth of the area.
"""

import argparse
import contextlib
import io
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.rows import make_job
from benchmarks.runs import Rows, run_ours
from meshmoe.launch.cpu import keep_freed_memory
from meshmoe.launch.rank import Rank
from meshmoe.trainer.cli.main import main as meshmoe
from meshmoe.trainer.engine.build import build
from meshmoe.trainer.engine.loop import train
from meshmoe.trainer.parallel.world import init_distributed

_SEQ_LENGTH, _IMAGES, _TOKEN_SIDE = 704, 4, 16
_SMALL_SIDES, _LARGE_SIDES = (3, 4), (10, 11, 12)  # in tokens
_TEMPLATE_TOKENS = 40  # room for the roles, and the tokens around each image
_RUN = (
    *("model=bench", "model.vision.num_layers=4", "model.vision.hidden_size=384"),
    *("model.vision.num_attention_heads=6", "model.vision.ffn_hidden_size=1536"),
    *("model.vision.patch_size=8", "model.vision.deepstack_layers=[1]", "device=cpu"),
    *("data=tokens", f"train.seq_length={_SEQ_LENGTH}", "train.log_every=1", "eval.every=0"),
    "optimizer.lr=3e-4",
)


def write_corpus(folder: Path, *, sizes_by_image: bool) -> Path:
    """Draw the images and the conversations, and prepare them."""
    rng, rows = random.Random(0), []
    for row in range(320):
        is_large, names, space = rng.random() < 0.25, [], _SEQ_LENGTH - _TEMPLATE_TOKENS
        for number in range(_IMAGES):
            is_large = rng.random() < 0.25 if sizes_by_image else is_large
            height, width = rng.choices(_LARGE_SIDES if is_large else _SMALL_SIDES, k=2)
            pixels = np.random.default_rng([row, number]).integers(0, 256, (height, width, 3), "u1")
            names.append(f"{row}-{number}.jpg")
            size = width * _TOKEN_SIDE, height * _TOKEN_SIDE
            Image.fromarray(pixels).resize(size).save(folder / names[-1])
            space -= height * width
        answer = "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=space))
        turns = ("user", "<image>" * _IMAGES), ("assistant", answer)
        messages = [{"role": role, "content": content} for role, content in turns]
        rows.append(json.dumps({"messages": messages, "images": names}))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    options = ["--tokenizer", "bytes", "--add-image-tokens", "--patch-size", "8", "--out"]
    with contextlib.redirect_stdout(io.StringIO()):
        assert not meshmoe(
            ["prepare", str(folder / "rows.jsonl"), *options, str(folder / "corpus")]
        )
    return folder / "corpus"


def _train(overrides: list[str], steps: int) -> Rows:
    """Return the rows of all steps but the first, which warms up."""
    return run_ours([*overrides, f"train.steps={steps}"], steps)[1:]


def _speed(rows: Rows) -> float:
    """Return the tokens a second over all steps, whose images differ."""
    return statistics.harmonic_mean([row["tokens_per_second"] for row in rows])


def _imbalance(rows: Rows, key: str) -> float:
    return statistics.fmean(row[key] for row in rows)


def balance(run: list[str], rounds: int) -> None:
    """Print the busiest rank's encoder work over the mean, on 8 ranks, beside a small decoder."""
    run = [*run, "model.num_layers=1", "model.vocab_size=null", "model.moe.ffn_hidden_size=16"]
    sizes = "parallel=ep8_fsdp", "train.global_batch_size=32", "train.micro_batch_size=2"
    for is_on in (True, False):
        rows = _train([*run, *sizes, f"vision_plan.balance={is_on}"], 1 + 2 * rounds)
        seconds, flops = (_imbalance(rows, f"vision_{key}imbalance") for key in ("", "flops_"))
        print(f"8 ranks, balance={is_on}: {seconds:.3f} in CPU time, {flops:.3f} in FLOPs")


def speedup(run: list[str], rounds: int) -> None:
    """Print the speed of a balanced run over that of the same run unbalanced, on 2 ranks."""
    half = "model.num_layers=2", "model.vocab_size=2048"  # leaves the encoder half of the work
    run, ratios = [*run, *half, "parallel=ep2_fsdp", "train.global_batch_size=2"], []
    for _ in range(rounds):
        on, off = (_train([*run, f"vision_plan.balance={is_on}"], 25) for is_on in (True, False))
        ratios.append(_speed(on) / _speed(off))
        vision, decoder = (
            sum(row[f"{part}_seconds"] for row in on) for part in ("vision", "decoder")
        )
        slowdown = sum(row["vision_seconds"] for row in off) / vision
        print(
            f"2 ranks: {_speed(on):,.0f} tokens/s balanced, {_speed(off):,.0f} unbalanced; the "
            f"encoder is {vision / (vision + decoder):.0%} of the work, and unbalanced its "
            f"busiest rank takes {slowdown:.2f} times as long"
        )
    print(f"2 ranks, balanced over unbalanced: {statistics.median(ratios):.2f}")


def peer(run: list[str], rounds: int) -> None:
    """Print the speed of one rank over that of transformers.

    The two take their steps in turn in this process, so they have one allocator, and any other load
    on the host falls on both.
    """
    from benchmarks.peer import logged_steps

    steps = 1 + 10 * rounds
    job = make_job(
        [*run, "parallel.world_size=1", "train.global_batch_size=2", f"train.steps={steps}"]
    )
    keep_freed_memory()
    with init_distributed(Rank(), "cpu", job.config.parallel.timeout_seconds) as device:
        pairs = list(zip(train(build(job, device)), logged_steps(job, "cast", device), strict=True))
    ours = 2 * _SEQ_LENGTH / statistics.fmean(result.seconds for result, _ in pairs[1:])
    theirs = _speed([row for _, row in pairs[1:]])
    print(f"one process: {ours:,.0f} tokens/s, and transformers {theirs:,.0f}: {ours / theirs:.2f}")


def main() -> None:
    rows = {row.__name__: row for row in (balance, speedup, peer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=lambda text: text.split(","), default=list(rows))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sizes-by-image", action="store_true", help="not by conversation")
    parser.add_argument("overrides", nargs="*", help="added to every run")
    args = parser.parse_intermixed_args()
    if unknown := set(args.rows) - rows.keys():
        parser.error(f"--rows has no {unknown.pop()}. Choose from {', '.join(rows)}")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with tempfile.TemporaryDirectory() as folder:
        corpus = write_corpus(Path(folder), sizes_by_image=args.sizes_by_image)
        for name in args.rows:
            rows[name]([*_RUN, f"data.path={corpus}", *args.overrides], args.rounds)


if __name__ == "__main__":
    main()
