"""Times `meshmoe report` on long runs: one real row, repeated with made-up curves."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.runs import python, read_metrics

SPIKE_STEP, SPIKE = 12_345, 9.75


def write_runs(sweep: Path, model: Path, runs: int, steps: int) -> None:
    """Write long copies of the real run in `model`.

    Each has a one-step loss spike, and the last one's final line is truncated.
    """
    row = read_metrics(model)[-1]
    evaluation = f', "eval_loss": 2.5, "expert_load": {row.pop("expert_load")}'
    varied = "step", "loss", "grad_norm", "eval_loss"
    rest = json.dumps({key: value for key, value in row.items() if key not in varied})[1:-1]
    for index in range(runs):
        folder = sweep / f"seed={index}"
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_bytes((model / "config.yaml").read_bytes())
        noise = np.random.default_rng(index).normal(0, 0.03, steps)
        losses = 2 + index / 20 + 3.5 / np.arange(1, steps + 1) ** 0.4 + noise
        losses[SPIKE_STEP - 1] = SPIKE
        text = "".join(
            f'{{"step": {step}, "loss": {loss}, "grad_norm": {loss / 4}, {rest}'
            f"{evaluation if step % 10 == 0 else ''}}}\n"
            for step, loss in enumerate(losses.tolist(), 1)
        )
        (folder / "metrics.jsonl").write_text(text[:-99] if index == runs - 1 else text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--out", default="report.html")
    args = parser.parse_args()
    out = Path(args.out).absolute()
    with tempfile.TemporaryDirectory() as work:
        python("train.py", "train.steps=2", f"run_dir={work}/model")
        sweep = Path(work, "sweep")
        write_runs(sweep, Path(work, "model"), args.runs, args.steps)
        read = sum(file.stat().st_size for file in sweep.glob("*/metrics.jsonl"))
        started = time.monotonic()
        python("-m", "meshmoe", "report", str(sweep), "--out", str(out))
        seconds = time.monotonic() - started
    print(f"{read / 1e9:.2f} GB of rows: {seconds:.1f} s, {out.stat().st_size / 1e6:.1f} MB, {out}")


if __name__ == "__main__":
    main()
