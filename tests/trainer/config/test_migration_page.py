"""Every meshmoe override on the page for Megatron's and torchtitan's users composes."""

import re

import pytest

from tests.helpers import ROOT, small_config, small_run

PAGE = (ROOT / "docs/coming-from-megatron-or-torchtitan.md").read_text()
TABLE_ROWS = [line for line in PAGE.splitlines() if line.startswith("|")]
OVERRIDES = re.findall(r"`([\w.]+=[^`]+)`", "\n".join(TABLE_ROWS))


@pytest.mark.parametrize("overrides", OVERRIDES)
def test_override_composes(overrides):
    if "init_from" in overrides:
        small_run("run_dir=runs/first train.steps=1")
    small_config("train.steps=null model.num_layers=8 model.moe.num_experts=32", overrides)
