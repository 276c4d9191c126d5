"""Trains Tiny Shakespeare with each low-precision setting, and compares the held-out losses.

    python -m benchmarks.precision tinyshakespeare.txt runs/precision

Every run computes in bf16. A setting passes if its mean over the seeds is within its bound of the
same optimizer's with fp32 state. A run that has ended is not repeated, so this can be stopped.
"""

import argparse
import itertools
import statistics
import sys
from pathlib import Path

from benchmarks.runs import has_logged, python, read_metrics
from meshmoe.trainer.compat import has_native_bf16
from meshmoe.trainer.display import table

_STEPS = 1000  # of experiment=shakespeare
_BF16_MASTER = "optimizer.master_dtype=bf16"
STORAGE = {
    "fp32": [],
    "bf16-state": ["optimizer.state_dtype=bf16"],
    "int8-state": ["optimizer.state_dtype=int8"],
    "bf16-master": [_BF16_MASTER, "optimizer.state_dtype=bf16"],
    "bf16-master-int8": [_BF16_MASTER, "optimizer.state_dtype=int8"],
    "reuse": ["optimizer.reuse_fp32_param=true"],
}
_FP8 = {
    f"fp8-{recipe}": ["model.fc_type=fp8", f"model.fp8.recipe={recipe}"]
    for recipe in ("rowwise", "blockwise")
}
_SETTINGS = {"adamw": STORAGE | _FP8, "muon": STORAGE}


def held_out_loss(text: Path, folder: Path, overrides: list[str]) -> float:
    """Return the final loss of the run in `folder`, and train it first if it has not ended."""
    if not has_logged(folder, _STEPS):
        common = "experiment=shakespeare", "precision=bf16", f"eval.every={_STEPS}"
        train = ["train.py"] if has_native_bf16("cpu") else ["-m", "benchmarks.upcast"]
        python(*train, *common, f"data.path={text}", f"run_dir={folder}", *overrides)
    return read_metrics(folder)[-1]["eval_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    rows, passed = (
        [("optimizer", "setting", "held-out loss by seed", "mean", "from fp32", "")],
        True,
    )
    for optimizer, settings in _SETTINGS.items():
        losses: dict[str, list[float]] = {name: [] for name in settings}
        for (name, overrides), seed in itertools.product(settings.items(), range(args.seeds)):
            folder = args.folder.resolve() / f"{optimizer}-{name}-{seed}"
            overrides = [f"optimizer={optimizer}", f"seed={seed}", *overrides]
            losses[name].append(held_out_loss(args.text.resolve(), folder, overrides))
        for name, values in losses.items():
            mean = statistics.fmean(values)
            gap = mean - statistics.fmean(losses["fp32"])
            within = abs(gap) <= (0.03 if name in _FP8 else 0.02)
            passed &= within
            figures = " ".join(f"{value:.4f}" for value in values), f"{mean:.4f}", f"{gap:+.4f}"
            rows.append((optimizer, name, *figures, "ok" if within else "OUT OF BOUND"))
    print("\n".join(table(rows, "lllrrl")))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
