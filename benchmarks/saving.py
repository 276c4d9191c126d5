"""How long the loop pauses for a save in the background, and for one that blocks.

python -m benchmarks.saving [--rounds N] [overrides]
"""

import argparse
import re
import statistics
import tempfile

from benchmarks.runs import ROOT, python, read_metrics

_EVERY, _SAVES = 3, 3
RECIPE = (
    "model=bench train.global_batch_size=8 train.seq_length=256 optimizer.lr=3e-4 eval.every=0 "
    f"train.log_every=1 train.steps={_EVERY * _SAVES + 2} checkpoint.every={_EVERY} "
    "checkpoint.keep=1"
)


def measure(background: bool, overrides: list[str]) -> tuple[list[float], list[float]]:
    """The pauses but for the last step's, which always blocks; and the steps just after them."""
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
    print(f"{'seconds':<12}{'pause':>8}{'lowest':>8}{'highest':>8}{'next step':>11}")
    medians = []
    for kind in kinds:
        pauses, after = ([value for one in runs for value in one[kind][n]] for n in (0, 1))
        medians.append(statistics.median(pauses))
        spread = f"{min(pauses):>8.2f}{max(pauses):>8.2f}"
        print(f"{kind:<12}{medians[-1]:>8.2f}{spread}{statistics.median(after):>11.2f}")
    print(f"background / blocking: {medians[0] / medians[1]:.2f}")


if __name__ == "__main__":
    main()
