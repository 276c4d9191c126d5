"""Tokens a second of `model=bench` in one process, beside transformers, in alternating runs.

python -m benchmarks.throughput [--text FILE] [--rounds N] [overrides]
"""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks.runs import Rows, python, run_ours
from launch.local import prefer_huge_pages
from trainer.commands.compose.app import App
from trainer.commands.preflight import prepare_job

WARM_UP_STEPS = 5
RECIPE = [
    "model=bench",
    "parallel.world_size=1",
    "train.steps=20",
    "train.global_batch_size=8",
    "train.seq_length=256",
    "train.log_every=1",
    "optimizer.lr=3e-4",
    "eval.every=0",
]


def run_peer(overrides: list[str]) -> Rows:
    return json.loads(python("-m", "benchmarks.throughput", "--peer", *overrides))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for train.py, for both sides")
    parser.add_argument("--text", type=Path, help="a text file to train on (default: data=stdlib)")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    prefer_huge_pages()  # as the trainer does, so that both sides have it
    data = ["data=text", f"data.path={args.text.resolve()}"] if args.text else []
    overrides = args.overrides if args.peer else [*RECIPE, *data, *args.overrides]
    job = prepare_job(App("train", overrides).config())
    if args.peer:
        from benchmarks.peer import train_peer

        print(json.dumps(train_peer(job)))
        return

    runs: dict[str, list[Rows]] = {"meshmoe": [], "transformers": []}
    for _ in range(args.rounds):
        runs["meshmoe"].append(run_ours(overrides))
        runs["transformers"].append(run_peer(overrides))
    print(f"{job.device_type}, {job.precision}; median over {args.rounds} runs of each one's steps")
    print(f"{'':<14}{'tokens/s':>10}{'lowest':>9}{'highest':>9}{'peak GB':>9}{'last loss':>11}")
    medians = {}
    for side, each in runs.items():
        speeds = [
            statistics.median(row["tokens_per_second"] for row in rows[WARM_UP_STEPS:])
            for rows in each
        ]
        medians[side] = statistics.median(speeds)
        memory = max(rows[-1]["peak_memory_bytes"] for rows in each) / 1e9
        figures = f"{medians[side]:>10,.0f}{min(speeds):>9,.0f}{max(speeds):>9,.0f}{memory:>9.2f}"
        print(f"{side:<14}{figures}{each[0][-1]['loss']:>11.3f}")
    print(f"ratio {medians['meshmoe'] / medians['transformers']:.2f}")


if __name__ == "__main__":
    main()
