"""Compares no load balancing, the auxiliary loss and the expert bias, on Tiny Shakespeare.

python -m benchmarks.balance TINYSHAKESPEARE.txt [--plot OUT.png] [overrides]
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.runs import Rows, run_ours

METHODS = {
    "none": ["model.moe.balance_loss_weight=0"],
    "loss": [],
    "bias": ["router=sigmoid_bias"],
}
KEY = "eval_expert_imbalance"


def plot(runs: dict[str, Rows], out: Path) -> None:
    """Plot each run's expert imbalance and held-out loss over the steps."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    load, loss = figure.subplots(1, 2)
    for name, rows in runs.items():
        steps = [row["step"] for row in rows]
        load.plot(steps, [row[KEY] for row in rows], ".-", label=name)
        loss.plot(steps, [row["eval_loss"] for row in rows], ".-")
    load.axhline(1.3, color="grey", linestyle=":", label="1.3")
    load.set(xlabel="step", ylabel="busiest expert over the mean", title="worst layer, held out")
    loss.set(xlabel="step", ylabel="nats a token", title="loss, held out")
    load.legend()
    figure.savefig(out, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("overrides", nargs="*", help="as for train.py, for all three runs")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_intermixed_args()
    recipe = ["experiment=shakespeare", f"data.path={args.text.resolve()}", "eval.every=100"]
    print("| balancing | held-out loss | busiest expert over the mean, by layer |\n|---|---|---|")
    runs = {}
    for name, method in METHODS.items():
        runs[name] = [row for row in run_ours([*recipe, *method, *args.overrides]) if KEY in row]
        last = runs[name][-1]
        layers = ", ".join(f"{value:.2f}" for key, value in last.items() if f"{KEY}/" in key)
        print(f"| {name} | {last['eval_loss']:.3f} | {layers} |", flush=True)
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
