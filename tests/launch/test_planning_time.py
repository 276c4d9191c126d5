"""How long `meshmoe plan` takes. It is among the timed tests: a busy core slows its neighbour."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from tests.helpers import shell, words
from tests.trainer.planner.helpers import DEEPSEEK


def test_the_largest_plan_is_quick_and_then_needs_no_torch():
    script = "import sys, time; from meshmoe.trainer.cli.main import main; main()"
    script += "; print('torch' in sys.modules, time.process_time())"
    settings = words(DEEPSEEK, "cluster.nodes=256 train.global_batch_size=15360 +json=out.json")
    environment = os.environ | {"XDG_CACHE_HOME": str(Path("empty").absolute())}
    outputs = []
    for imports_torch, most_seconds in (("True", 60), ("False", 10)):
        done = shell(sys.executable, "-c", script, "plan", *settings, env=environment, timeout=280)
        assert done.returncode == 0, done.stderr
        *output, imported, seconds = done.stdout.split()
        assert imported == imports_torch and float(seconds) < most_seconds
        outputs.append(output[output.index("model") :])
    assert outputs[0] == outputs[1]
    for text in ("GPU times are estimates", "margin for uneven routing", "to finish", "MFU"):
        assert text in done.stdout
    entries = json.loads(Path("out.json").read_text())
    speeds = [entry["tokens_per_second"] for entry in entries]
    assert len(speeds) > 5 and speeds == sorted(speeds, reverse=True)
    assert shlex.join(entries[0]["overrides"]) in done.stdout
    for entry in entries:
        assert sum(entry["memory_parts"].values()) == pytest.approx(entry["peak_memory_bytes"])
        assert entry["peak_memory_bytes"] <= (0.95 * 79.11 - 3) * 2**30
