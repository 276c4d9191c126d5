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
from meshmoe.trainer.cli.train import train
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.compose.overrides import normalise
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import key_types, parse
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
# On a GPU, each `auto` would cost a trial.
NO_TRIAL = "ep_plan.backend=fused " + " ".join(
    f"kernels.{key}=torch" for key in vars(KernelsConfig())
)


def words(*overrides):
    return [word for text in overrides for word in text.split()]


def compose(*overrides):
    return App("train", words(*overrides)).config()


@functools.cache
def _with_presets(*presets):
    plain = OmegaConf.to_container(App("train", presets).composed())
    return json.dumps({key: value for key, value in plain.items() if key != "hydra"})


def small_config(*overrides):
    """`compose(*SMALL, *overrides)`. Hydra is slow, so it runs once for each choice of presets."""
    typed = words(*SMALL, *overrides)
    keys = [word for word in typed if word.partition("=")[0] in key_types()]
    presets = [word for word in typed if word not in keys]
    if re.search(r"model\.path|init_from|\$|=\{", " ".join(typed)) or not all(
        re.fullmatch(r"(?!model=|experiment=)\w+=\w+", word) for word in presets
    ):
        return compose(*typed)
    plain = json.loads(_with_presets(*presets))
    for one in PARSER.parse_overrides([normalise(word, [], sweep=False) for word in keys]):
        *sections, name = one.key_or_group.split(".")
        functools.reduce(dict.get, sections, plain)[name] = one.value()
    return parse(RunConfig, plain)


def small_job(*overrides):
    return prepare_job(small_config(*overrides))


def small_run(*overrides):
    """Train, and return the rows of metrics.jsonl."""
    folder = tempfile.mkdtemp(dir=".")
    config = small_config(f"run_dir={folder}", *overrides)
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
