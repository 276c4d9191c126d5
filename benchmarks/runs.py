"""Runs the trainer as a user would, and reads what it logged."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

Rows = list[dict[str, float]]


def python(*args: str) -> str:
    command = [sys.executable, *args]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_metrics(folder: Path | str) -> Rows:
    return list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))


def run_ours(overrides: list[str]) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        python("train.py", *overrides, f"run_dir={folder}")
        return read_metrics(folder)
