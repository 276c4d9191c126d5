"""Train the default model on real text, from train.py to its last save, and check that it learns.

python -m benchmarks.gpu_check.training [overrides]
"""

import subprocess
import sys
import tempfile

from benchmarks.runs import ROOT, read_metrics

_RUN = "parallel.world_size=1", "train.steps=40", "eval.every=40"
# Last loss over first. Bytes of Python source start at ln 256 = 5.5, and unigram frequencies give
# about 3.3, which a working run passes in its first 40 steps.
_MAX_LOSS_RATIO = 0.7


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            str(ROOT / "train.py"),
            *_RUN,
            *sys.argv[1:],
            f"run_dir={folder}",
        ]
        if status := subprocess.run(command).returncode:
            print(f"train.py ended with status {status}")
            return 1
        rows = read_metrics(folder)
    first, last = rows[0]["loss"], rows[-1]["loss"]
    if any(row.get("skipped") for row in rows):
        print("steps were skipped for a loss or gradient that was not finite")
        return 1
    learnt = last < _MAX_LOSS_RATIO * first
    verdict = "" if learnt else f", and should be below {_MAX_LOSS_RATIO * first:.3f}"
    print(f"the loss went from {first:.3f} to {last:.3f} in {rows[-1]['step']} steps{verdict}")
    return 0 if learnt else 1


if __name__ == "__main__":
    sys.exit(main())
