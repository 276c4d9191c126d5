"""Measures how long training pauses for an asynchronous save, and for a blocking one.

python -m benchmarks.saving [--rounds N] [overrides]
"""

import argparse
import re
import statistics
import tempfile

from benchmarks.runs import ROOT, python, read_metrics
from meshmoe.trainer.display import table

_EVERY, _SAVES = 3, 3
RECIPE = (
    "model=bench train.global_batch_size=8 train.seq_length=256 optimizer.lr=3e-4 eval.every=0 "
    f"train.log_every=1 train.steps={_EVERY * _SAVES + 2} checkpoint.every={_EVERY} "
    "checkpoint.keep=1"
)


def measure(background: bool, overrides: list[str]) -> tuple[list[float], list[float]]:
    """Return the seconds of each pause and of the step after it. The last save is left out."""
    with tempfile.TemporaryDirectory(dir=ROOT, prefix="saving-") as folder:  # /tmp may be in memory
        settings = f"checkpoint.background={background}", f"run_dir={folder}"
        shown = python("train.py", *RECIPE.split(), *overrides, *settings)
        rows = read_metrics(folder)
    pauses = [float(seconds) for seconds in re.findall(r"a pause of ([\d.]+) s", shown)[:-1]]
    after = [rows[0]["tokens"] / row["tokens_per_second"] for row in rows[_EVERY::_EVERY]]
    return pauses, after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for train.py")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each kind, in turn")
    args = parser.parse_intermixed_args()
    kinds = {"background": True, "blocking": False}
    runs = [{k: measure(on, args.overrides) for k, on in kinds.items()} for _ in range(args.rounds)]
    rows, medians = [["seconds", "pause", "lowest", "highest", "next step"]], []
    for kind in kinds:
        pauses = [seconds for run in runs for seconds in run[kind][0]]
        next_steps = [seconds for run in runs for seconds in run[kind][1]]
        medians.append(statistics.median(pauses))
        figures = medians[-1], min(pauses), max(pauses), statistics.median(next_steps)
        rows.append([kind, *(f"{seconds:.2f}" for seconds in figures)])
    print(*table(rows, "lrrrr"), sep="\n")
    print(f"background / blocking: {medians[0] / medians[1]:.2f}")


if __name__ == "__main__":
    main()
