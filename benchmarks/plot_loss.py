"""Draws a run's losses, as in the README.

python -m benchmarks.plot_loss RUN_DIR OUT.png
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.runs import read_metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    rows = read_metrics(args.run_dir)
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    for key, label, style in (("loss", "training", ".-"), ("eval_loss", "held out", "D")):
        points = [(row["step"], row[key]) for row in rows if key in row]
        axes.plot(*zip(*points, strict=True), style, label=label)
    axes.set(xlabel="step", ylabel="loss (nats a token)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
