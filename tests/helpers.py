import os
import subprocess
import sys
import tempfile

import torch

from benchmarks.runs import ROOT, read_metrics
from trainer.commands.compose.app import App
from trainer.commands.preflight import prepare_job
from trainer.commands.train import train

TRAIN = [sys.executable, str(ROOT / "train.py")]
CPU = torch.device("cpu")

# 24 sequences and 12 experts divide over 2, 3, 4 and 6 ranks.
SMALL = [
    "device=cpu",
    "precision=fp32",
    "model.hidden_size=32",
    "model.moe.num_experts=12",
    "model.moe.ffn_hidden_size=16",
    "train.seq_length=16",
    "train.steps=3",
    "train.log_every=1",
    "schedule.warmup_steps=1",
    "eval.every=0",
]


def words(*overrides):
    return [word for text in overrides for word in text.split()]


def compose(*overrides):
    return App("train", words(*overrides)).config()


def small_job(*overrides):
    return prepare_job(compose(*SMALL, *overrides))


def small_run(*overrides):
    """Train, and return the rows of metrics.jsonl."""
    folder = tempfile.mkdtemp(dir=".")
    config = compose(*SMALL, f"run_dir={folder}", *overrides)
    train(config)
    return read_metrics(config.run_dir)


def column(rows, key):
    return [row.get(key) for row in rows]


def shell(*command, timeout=150, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def assert_within_bounds(actual, expected):
    """Each tensor within 1e-4 of its own norm plus 1e-7 of the global norm."""
    assert actual.keys() == expected.keys()
    total = sum(tensor.double().square().sum() for tensor in expected.values()).sqrt()
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() <= 1e-4 * tensor.norm() + 1e-7 * total, name


def planted(fault):
    """The arguments after `python`, and the environment, of a meshmoe with this fault."""
    return ["-m", "tests.planted"], {**os.environ, "FAULT": fault, "PYTHONPATH": str(ROOT)}
