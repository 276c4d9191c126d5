"""Small configs, jobs and runs, and the assertions that tests throughout the suite share."""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile

import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from benchmarks.runs import ROOT, read_metrics
from meshmoe.models.config import KernelsConfig
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.compose.overrides import normalise
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import key_types, parse
from meshmoe.trainer.run.commands import train
from meshmoe.trainer.run.preflight import prepare_job

TRAIN = [sys.executable, str(ROOT / "train.py")]
CPU = torch.device("cpu")
PARSER = OverridesParser.create()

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
PAIRS_FOLDER = ROOT / "tests/trainer/data/prepare/format_3"
PAIRS = f"data=tokens data.path={PAIRS_FOLDER} train.seq_length=160 train.global_batch_size=4"
# Fixes every kernel, because on a GPU each `auto` would time the candidates first.
NO_TRIAL = "ep_plan.backend=fused " + " ".join(
    f"kernels.{key}=torch" for key in vars(KernelsConfig()) if key != "fp8"
)


def words(*overrides):
    """Split strings such as "a=1 b=2" into one list of command-line arguments."""
    return [word for text in overrides for word in text.split()]


def compose(*overrides):
    """Return the config that `meshmoe train` would run with these arguments."""
    return App("train", words(*overrides)).config()


@functools.cache
def _with_presets(*presets):
    """Return the merged presets as JSON, so that each caller parses a fresh copy."""
    values = OmegaConf.to_container(App("train", presets).composed())
    return json.dumps({key: value for key, value in values.items() if key != "hydra"})


def small_config(*overrides):
    """Return `compose(*SMALL, *overrides)`. Hydra is slow, so it runs once a choice of presets."""
    arguments = words(*SMALL, *overrides)
    keys = [word for word in arguments if word.partition("=")[0] in key_types()]
    presets = [word for word in arguments if word not in keys]
    simple_values = not re.search(r"model\.path|init_from|\$|=\{", " ".join(arguments))
    simple_presets = all(re.fullmatch(r"(?!model=|experiment=)\w+=\w+", word) for word in presets)
    if not (simple_values and simple_presets):
        return compose(*arguments)
    values = json.loads(_with_presets(*presets))
    for override in PARSER.parse_overrides([normalise(word, [], sweep=False) for word in keys]):
        *sections, name = override.key_or_group.split(".")
        functools.reduce(dict.get, sections, values)[name] = override.value()
    return parse(RunConfig, values)


def small_job(*overrides):
    """Return the job for `small_config`, as it is after the preflight checks."""
    return prepare_job(small_config(*overrides))


def small_run(*overrides):
    """Train, and return the rows of metrics.jsonl."""
    folder = tempfile.mkdtemp(dir=".")
    config = small_config(f"run_dir={folder}", *overrides)
    train(config)
    return read_metrics(config.run_dir)


def column(rows, key):
    """Return one metric from each row, or None where a row lacks it."""
    return [row.get(key) for row in rows]


def shell(*command, timeout=150, **options):
    """Run a command to its end, and capture its output as text."""
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def assert_within_bounds(actual, expected):
    """Assert that each tensor is off by at most 1e-4 of its norm plus 1e-7 of the global norm."""
    assert actual.keys() == expected.keys()
    total = sum(tensor.double().square().sum() for tensor in expected.values()).sqrt()
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() <= 1e-4 * tensor.norm() + 1e-7 * total, name


def with_fault(fault):
    """Return Python's arguments and environment for a meshmoe with this fault injected."""
    return ["-m", "tests.fault_injection"], {**os.environ, "FAULT": fault, "PYTHONPATH": str(ROOT)}
