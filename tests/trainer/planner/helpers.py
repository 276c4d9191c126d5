import json
from pathlib import Path

from meshmoe.trainer.cli import plan as command
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.planner.probe.cluster import machine_for
from meshmoe.trainer.planner.probe.profiler import Profiler, typical_document_length
from meshmoe.trainer.planner.search.best_first import Search
from tests.helpers import SMALL, words

QWEN = "model=qwen3_30b_a3b cluster=h100 train.seq_length=4096 train.global_batch_size=512"
DEEPSEEK = "model=deepseek_v3 cluster=h100 train.seq_length=4096"
LITTLE = " ".join([*SMALL, "model.vocab_size=256"])


def plan(*overrides):
    """Run `meshmoe plan`, and return what it writes as JSON."""
    assert command.main([*words(*overrides), "+json=plans/plan.json"]) == 0
    return json.loads(Path("plans/plan.json").read_text())


def values(entry):
    return dict(override.split("=") for override in entry["overrides"])


def search(*overrides):
    config = App("plan", words(*overrides)).config()
    machine = machine_for(config, measures=False)
    return Search(config, machine, Profiler(config, machine, typical_document_length(config, None)))
